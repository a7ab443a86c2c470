"""A few of a run's own examples, kept beside its result. An export is calibrated and measured on them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truetune.core.tree import REJECTED, Examples, TokenPath, Tree
from truetune.data.run_data import RunData
from truetune.errors import InputError, check_version, first_line
from truetune.notices import notice
from truetune.objectives import Objective

FILE = "probe.jsonl"
CALIBRATION_FILE = "calibration.jsonl"
FILES = (FILE, CALIBRATION_FILE)
FORMAT_VERSION = 1
CALIBRATION_TOKENS = 131_072
_CALIBRATION_EXAMPLES = 1024
_CALIBRATION_PATH = 2048
_MOST_EXAMPLES = 64
_MOST_TOKENS = 16_384
_MOST_TARGETS = 256  # of a path, so that one long answer is not the whole sample
LONGEST_PATH = 4096


@dataclass(frozen=True)
class Probe:
    """Examples to measure a model on.

    Attributes:
        trees: The examples, in the tokens that the run gave them.
        kind: What they are, in words for the user, such as "held-out rows".
        shows_gain: Whether the run set out to make their answers likelier, and their rejected answers less likely.
    """

    trees: list[Tree]
    kind: str
    shows_gain: bool = False

    @classmethod
    def of(cls, trees: Iterable[Tree], kind: str, shows_gain: bool = False, whole_paths: bool = False) -> "Probe":
        """Take the first examples that fit. One with images is passed over, and so is a very long one."""
        kept: list[Tree] = []
        tokens = 0
        for tree in trees:
            if whole_paths:
                paths = tree.paths
            else:
                paths = tuple(_shortened(path) for path in tree.paths if len(path.targets))
            if tree.images or not paths or max(map(len, paths)) > LONGEST_PATH:
                continue
            kept.append(Tree(paths, tree.desirable))
            tokens += sum(map(len, paths))
            if tokens >= _MOST_TOKENS or len(kept) == _MOST_EXAMPLES:
                break
        return cls(kept, kind, shows_gain)

    def limited(self, tokens: int) -> "Probe":
        """Return the first examples, up to the one that reaches so many tokens."""
        totals = np.cumsum([sum(map(len, tree.paths)) for tree in self.trees])
        return Probe(self.trees[: int(np.searchsorted(totals, tokens)) + 1], self.kind, self.shows_gain)

    def signed_paths(self) -> Iterator[tuple[TokenPath, int]]:
        """Yield each path with 1, or with -1 if it is an answer to avoid."""
        for tree in self.trees:
            for path in tree.paths:
                is_bad = path.branch == REJECTED or tree.desirable is False
                yield path, -1 if is_bad else 1


def spread_over(examples: Examples, most: int = _MOST_EXAMPLES) -> Iterator[Tree]:
    """Yield examples from all over a set, in an order in which the first few are far apart too."""
    places = np.linspace(0, len(examples) - 1, min(len(examples), most)).round().astype(int)
    for place in np.random.RandomState(0).permutation(places):
        yield examples[int(place)]


def for_calibration(trees: Iterable[Tree], kind: str, tokens: int = CALIBRATION_TOKENS) -> Probe:
    """Take about so many tokens of examples. Of each, the first path is kept, and no image."""
    kept: list[Tree] = []
    for tree in trees:
        path = tree.paths[0]
        path = path.cut(min([_CALIBRATION_PATH, *(span.start for span in path.images)]))
        if len(path):
            kept.append(Tree((TokenPath.of(path.tokens, np.zeros(len(path))),)))
        tokens -= len(path)
        if tokens <= 0:
            break
    return Probe(kept, kind)


def of_run(data: RunData, objective: Objective, has_own_loss: bool) -> dict[str, Probe]:
    """Choose the rows that a result keeps, by the name of their file."""
    examples = data.train if data.eval is None else data.eval
    kind = "training rows" if data.eval is None else "held-out rows"
    shows_gain = not has_own_loss and not objective.imitates
    return {
        FILE: Probe.of(spread_over(examples), kind, shows_gain, objective.classifier),
        CALIBRATION_FILE: for_calibration(spread_over(data.train, _CALIBRATION_EXAMPLES), "training rows"),
    }


def write_probe(folder: Path, probe: Probe, name: str = FILE) -> None:
    """Write the examples into a result's folder, a line each."""
    lines: list[object] = [{"format_version": FORMAT_VERSION, "kind": probe.kind, "shows_gain": probe.shows_gain}]
    for tree in probe.trees:
        paths = [
            {"tokens": path.tokens.tolist(), "trained": path.targets.tolist(), "branch": path.branch}
            for path in tree.paths
        ]
        lines.append({"paths": paths, "desirable": tree.desirable})
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def read_probe(folder: Path, vocabulary: int, name: str = FILE) -> Probe | None:
    """Return the examples that were kept with a result. None if it has none that can be used."""
    file = folder / name
    if not file.is_file():
        return None
    try:
        header, *lines = map(json.loads, file.read_bytes().splitlines())
        check_version(str(file), header["format_version"], FORMAT_VERSION)
        trees = [
            Tree(tuple(_read_path(vocabulary, **path) for path in line["paths"]), line["desirable"]) for line in lines
        ]
        probe = Probe(trees, str(header["kind"]), bool(header["shows_gain"]))
        if name == FILE:
            probe = Probe.of(trees, probe.kind, probe.shows_gain, whole_paths=True)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
        notice("probe_damaged", f"{file} is damaged ({first_line(error)}), so the export does without its rows.")
        return None
    return probe if probe.trees else None


def _read_path(vocabulary: int, tokens: list[int], trained: list[int], branch: int) -> TokenPath:
    if not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise ValueError("it has a token that the model lacks")
    marks = np.zeros(len(tokens), dtype=bool)
    marks[trained] = True
    return TokenPath.of(tokens, marks, branch)


def _shortened(path: TokenPath) -> TokenPath:
    return path.cut(int(path.targets[:_MOST_TARGETS][-1]) + 1)
