"""truetune compare: say whether one model is better than another."""

import json
import textwrap

from truetune import console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError
from truetune.reporting.verdict import STARTING_MODEL, examples, verdict_text
from truetune.runs.verdicts import Verdict

_LONGEST_TEXT = 200


def main(arguments: list[str]) -> int:
    purpose = (
        "A run beside the model that it started from, on its held-out rows. Or any two runs, folders, Hub ids or "
        "endpoints' URLs, on --data."
    )
    parser = SettingsParser("compare", purpose, operands="RUN | BASELINE CANDIDATE")
    parser.switch("json", "print the comparison as JSON, as a run keeps it in verdict.json")
    parser.option("baseline_name", "the model to ask for, where the baseline's endpoint serves several")
    parser.option("candidate_name", "the same for the candidate")
    options = parser.parse(arguments)
    if len(options.operands) not in (1, 2):
        raise InputError("Name a run, or a baseline and a candidate, before the settings. See truetune compare --help.")

    from truetune.comparing import compare

    names = {"baseline_name": options.baseline_name, "candidate_name": options.candidate_name}
    verdict = compare(*options.operands, **names, **options.settings)
    if options.json:
        console.result(json.dumps(verdict))
        return 0
    console.result(console.table([("baseline", verdict["baseline"]), ("candidate", verdict["candidate"])]))
    _show_examples(verdict)
    console.result("\n" + verdict_text(verdict, STARTING_MODEL if len(options.operands) == 1 else "the baseline"))
    return 0


def _show_examples(verdict: Verdict) -> None:
    for example in examples(verdict):
        fields = [(label, textwrap.shorten(text, _LONGEST_TEXT, placeholder=" …")) for label, text in example.fields]
        console.result(f"\n{example.title}\n{console.table(fields)}")
