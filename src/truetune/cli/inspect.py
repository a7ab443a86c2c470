"""`truetune inspect`: show what would be trained on."""

import json
import math
import os
import sys
from typing import TYPE_CHECKING

from truetune import api, console
from truetune.cli.options import SettingsParser
from truetune.errors import InputError
from truetune.notices import send
from truetune.objectives import objective_class

if TYPE_CHECKING:
    from truetune.core.tree import Tree
    from truetune.data.inspection import Inspection, Span

_GREEN = "\x1b[32m"
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"
_OPEN = "[["
_CLOSE = "]]"
# An example is shortened in the middle, so that a few fill a screen and no more.
_MOST_SEQUENCES = 3
_MOST_SPANS = 12
_MOST_LINES = 12  # of a span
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
        for problem in inspection.notices:
            send(problem)
        sys.stdout.writelines(json.dumps(record) + "\n" for record in inspection.records())
    else:
        print(report(inspection, int(options.examples), _wants_colour()))
    if inspection.fault:
        raise InputError(inspection.fault)
    return 0


def report(inspection: "Inspection", count: int, colour: bool) -> str:
    """Return the inspection as text.

    All that comes from the data goes through `printable`, so the only escapes are the colours.
    """
    if colour:
        legend = f"{_GREEN}green{_RESET}"
    else:
        legend = f"between {_OPEN} and {_CLOSE}"
    count = min(count, len(inspection.train))
    sections = []
    if count and objective_class(inspection.objective).learns_from_rewards:
        sections.append("These are the prompts. The model trains on what it samples after them.")
    elif count:
        sections.append(f"Trained tokens are {legend}.")
    for index in range(count):
        sections += _example(inspection, index, colour)
    plain = []
    if inspection.histogram:
        plain.append(f"Lengths, in tokens\n{_bars(inspection.histogram)}")
    plain.append(f"Summary\n{console.table([('objective', inspection.objective), *inspection.summary.lines()])}")
    problems = "\n".join(f"  - {problem}" for problem in inspection.problems())
    plain.append(f"To check\n{problems}" if problems else "No row is dropped or cut.")
    return "\n\n".join([*sections, *map(console.printable, plain)])


def _example(inspection: "Inspection", index: int, colour: bool) -> list[str]:
    """Return a section for each sequence of an example, or for its first and its last where it has many."""
    tree = inspection.train[index]
    origin = console.printable(inspection.train.origin(index))
    titled = list(zip(_titles(tree), tree.paths, strict=True))
    if len(titled) > _MOST_SEQUENCES:
        titled = [titled[0], titled[-1]]
    return [f"--- {origin}{title}\n{_sequence(inspection.spans(path), colour)}" for title, path in titled]


def _titles(tree: "Tree") -> list[str]:
    if any(path.branch for path in tree.paths):
        return [", rejected" if path.branch else ", chosen" for path in tree.paths]
    label = {None: "", True: ", desirable", False: ", undesirable"}[tree.desirable]
    count = len(tree.paths)
    if count == 1:
        return [label]
    return [f"{label}, sequence {number} of {count}" for number in range(1, count + 1)]


def _sequence(spans: list["Span"], colour: bool) -> str:
    if len(spans) > 2 * _MOST_SPANS:
        half = _MOST_SPANS // 2
        hidden = sum(len(text) for text, _ in spans[half:-half])
        spans = [*spans[:half], (f" ... ({hidden:,} characters not shown) ... ", False), *spans[-half:]]
    return "".join(_shown(span, colour) for span in spans)


def _shown(span: "Span", colour: bool) -> str:
    text, trained = span
    text = console.printable(_shortened(text))
    if colour:
        return f"{_GREEN if trained else _DIM}{text}{_RESET}"
    if trained:
        return f"{_OPEN}{text}{_CLOSE}"
    return text


def _shortened(text: str) -> str:
    if len(text) <= 1.25 * _LONGEST_SPAN and text.count("\n") <= 2 * _MOST_LINES:
        return text
    middle = len(text) // 2
    head = "\n".join(text[:middle][: _LONGEST_SPAN // 2].split("\n")[: _MOST_LINES // 2])
    tail = "\n".join(text[middle:][-_LONGEST_SPAN // 2 :].split("\n")[-_MOST_LINES // 2 :])
    return f"{head} ... ({len(text) - len(head) - len(tail):,} characters not shown) ... {tail}"


def _bars(histogram: list[tuple[int, int, int]]) -> str:
    most = max(count for _, _, count in histogram)
    lines = []
    for low, high, count in histogram:
        label = f"{low:,}-{high:,}" if low < high else f"{low:,}"
        bar = "#" * math.ceil(count * _BAR_WIDTH / most)
        lines.append((label, f"{bar} {count:,}".strip()))
    return console.table(lines)


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
