"""`truetune inspect`: show what would be trained on."""

import json
import os
import sys
from typing import TYPE_CHECKING

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection, Span

_GREEN, _DIM, _RESET = "\x1b[32m", "\x1b[2m", "\x1b[0m"
_OPEN, _CLOSE = "[[", "]]"
_LONGEST_SPAN = 1200
_BAR_WIDTH = 40


def main(arguments: list[str]) -> int:
    parser = SettingsParser("inspect", "Show what would be trained on; loads no weights.")
    parser.switch("json", "print a line of token ids for each row")
    parser.option("examples", "how many examples to show (default: 3)", default="3", metavar="N")
    options = parser.parse(arguments)
    if not options.examples.isdecimal():
        raise InputError(f"--examples takes a whole number, not {options.examples!r}.")
    inspection = api.inspect(options.file, **options.settings)
    if options.json:
        for problem in inspection.problems():
            console.notice(problem)
        sys.stdout.writelines(json.dumps(record) + "\n" for record in inspection.records())
    else:
        print(report(inspection, int(options.examples), _wants_colour()))
    if inspection.fault:
        raise InputError(inspection.fault)
    return 0


def report(inspection: "Inspection", count: int, colour: bool) -> str:
    """All that comes from the data goes through `printable`, so the only escapes are the colours."""
    legend = f"{_GREEN}green{_RESET}" if colour else f"between {_OPEN} and {_CLOSE}"
    examples = inspection.examples(count)
    sections = [f"Trained tokens are {legend}."] if examples else []
    if examples and inspection.objective == "grpo":
        sections = ["These are the prompts. The model trains on what it samples after them."]
    for index, (origin, sequences) in enumerate(examples):
        for title, spans in zip(_titles(inspection, index), sequences, strict=True):
            sections.append(
                f"--- {console.printable(origin)}{title}\n{''.join(_shown(span, colour) for span in spans)}"
            )
    summary = console.table([("objective", inspection.objective), *inspection.summary.lines()])
    problems = "\n".join(f"  - {problem}" for problem in inspection.problems())
    plain = [
        *([f"Lengths, in tokens\n{_bars(inspection.histogram)}"] if inspection.histogram else []),
        f"Summary\n{summary}",
        f"To check\n{problems}" if problems else "No row is dropped or cut.",
    ]
    return "\n\n".join([*sections, *map(console.printable, plain)])


def _titles(inspection: "Inspection", index: int) -> list[str]:
    tree = inspection.train[index]
    if any(path.branch for path in tree.paths):
        return [", rejected" if path.branch else ", chosen" for path in tree.paths]
    label = {None: "", True: ", desirable", False: ", undesirable"}[tree.desirable]
    count = len(tree.paths)
    return [label + (f", sequence {number} of {count}" if count > 1 else "") for number in range(1, count + 1)]


def _shown(span: "Span", colour: bool) -> str:
    text, trained = span
    if (hidden := len(text) - _LONGEST_SPAN) > _LONGEST_SPAN // 4:
        text = f"{text[: _LONGEST_SPAN // 2]} ... ({hidden:,} characters not shown) ... {text[-_LONGEST_SPAN // 2 :]}"
    text = console.printable(text)
    if colour:
        return f"{_GREEN if trained else _DIM}{text}{_RESET}"
    return f"{_OPEN}{text}{_CLOSE}" if trained else text


def _bars(histogram: list[tuple[int, int, int]]) -> str:
    most = max(count for _, _, count in histogram)
    return console.table(
        [
            (
                f"{low:,}-{high:,}" if low < high else f"{low:,}",
                f"{'#' * -(-count * _BAR_WIDTH // most)} {count:,}".strip(),
            )
            for low, high, count in histogram
        ]
    )


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
