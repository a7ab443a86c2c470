"""Before a built-in reward teaches anything, see that it tells right from wrong on the run's own references."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from truetune.data.prompts import PromptRow
from truetune.notices import Notice
from truetune.rl.rewards.final_answer import final_math, without_reasoning
from truetune.rl.rewards.functions import RewardFunction

MOST_REFERENCES = 500
_MOST_SECONDS = 30
_ROWS_NAMED = 5
_REFERENCES_TRIED_AS_OTHERS = 20
_PROBLEMS = {
    "reference_not_matched": "does not give 1 to the reference itself",
    "reference_matches_nothing": "gives 1 to an empty reply",
    "reference_matches_another": "gives 1 to another row's reference too",
}


def check_built_in_rewards(functions: Sequence[RewardFunction], rows: Sequence[PromptRow]) -> list[Notice]:
    """Return a notice for each kind of row that a built-in reward would misjudge."""
    found = []
    for function in functions:
        if not function.is_built_in:
            continue
        if "reference" in function.named:
            found += _without_reference(function, rows)
            found += _misjudged(function, _sample(rows))
        elif function.function([""]) == [1]:
            found.append(Notice("reward_for_nothing", f"The reward {function.name} gives 1 to an empty reply."))
    return found


def _without_reference(function: RewardFunction, rows: Sequence[PromptRow]) -> list[Notice]:
    blank = [row.origin for row in rows if not row.accepted_answers]
    if not blank:
        return []
    text = (
        f"The reference is blank or missing in {len(blank):,} of {len(rows):,} rows, so the reward {function.name} "
        f"does not score them: {_listed(blank)}."
    )
    return [Notice("reference_blank", text)]


def _sample(rows: Sequence[PromptRow]) -> list[list[PromptRow]]:
    """Return the rows of each different reference, for references that are spread evenly over the data."""
    by_reference = defaultdict(list)
    for row in rows:
        if row.accepted_answers:
            by_reference[row.accepted_answers].append(row)
    groups = list(by_reference.values())
    count = min(len(groups), MOST_REFERENCES)
    return [groups[at * len(groups) // count] for at in range(count)]


def _misjudged(function: RewardFunction, sample: list[list[PromptRow]]) -> list[Notice]:
    deadline = time.monotonic() + _MOST_SECONDS
    references = [rows[0].accepted_answers for rows in sample]
    problems: dict[str, list[PromptRow]] = defaultdict(list)
    found = []
    checked = 0
    for at, rows in enumerate(sample):
        if time.monotonic() > deadline:
            text = f"The reward {function.name} is slow here, so only {at:,} references were checked before the run."
            found.append(Notice("reference_check_cut", text))
            break
        checked += len(rows)
        for code in _problems(function, references[at], _another_reference(references, at)):
            problems[code] += rows
    for code, rows in problems.items():
        named = [f"{row.origin} ({row.accepted_answers[0][-40:]!r})" for row in rows]
        text = f"In {len(rows):,} of {checked:,} rows checked, the reward {function.name} {_PROBLEMS[code]}"
        remedy = "Correct those references, or choose other `reward_funcs`."
        found.append(Notice(code, f"{text}: {_listed(named)}.", remedy=remedy))
    return found


def _problems(function: RewardFunction, accepted: tuple[str, ...], others: list[str]) -> list[str]:
    replies = [accepted[0], "", *others]
    of_itself, of_nothing, *of_others = function.function(replies, [accepted] * len(replies))
    failed = (of_itself != 1, bool(of_nothing), any(of_others))
    return [code for code, fails in zip(_PROBLEMS, failed, strict=True) if fails]


def _another_reference(references: list[tuple[str, ...]], at: int) -> list[str]:
    """Return the next reference whose answer is written otherwise, if there is one near."""
    own = set(map(_as_written, references[at]))
    for step in range(1, min(len(references), _REFERENCES_TRIED_AS_OTHERS)):
        other = references[(at + step) % len(references)][0]
        if _as_written(other) not in own:
            return [other]
    return []


def _as_written(reference: str) -> str | float:
    text = final_math(without_reasoning(reference)).text
    with suppress(ValueError):
        return float(text.replace(",", ""))
    return text.replace(" ", "")


def _listed(names: list[str]) -> str:
    listed = "; ".join(names[:_ROWS_NAMED])
    if len(names) > _ROWS_NAMED:
        return f"{listed} and {len(names) - _ROWS_NAMED:,} more"
    return listed
