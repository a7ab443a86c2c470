"""Trees laid out for one forward pass: packed with no padding, or padded with one path a row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.core.tree import BRANCHES, Image, ImageSpan, TokenPath, Tree, depth_first, trie_size

Indices = NDArray[np.int64]


class Fixed(NamedTuple):
    """One shape for every batch. It has as many targets as tokens."""

    rows: int
    width: int
    examples: int


@dataclass(frozen=True)
class Packing:
    """How a model wants its batches."""

    packed: bool = True
    # Examples share beginnings, and tokens that no target depends on are left out. Off where the model's result
    # depends on each example's full set of tokens, as a balance loss does.
    minimal: bool = True
    # The width is rounded up to this, since some libraries build a kernel for each new shape.
    multiple: int = 1
    # An example with a longer path runs alone, since the model's positions follow the longest path in the batch.
    alone_above: int | None = None
    # Where attention copies each path's keys, shared ones included, the paths may sum to this many budgets.
    most_copies: int | None = None
    # Filler brings every tensor to this shape. An example too large for it gets a multiple of it.
    fixed: Fixed | None = None
    # A classifier reads the model's output at a marked token. A language model predicts it from the one before.
    reads_target: bool = False

    def inputs(self, path: TokenPath) -> Indices:
        return path.keys[: len(path.context) + self.reads_target] if self.minimal else path.keys


@dataclass(frozen=True)
class Request:
    """What is asked of a pass, besides its tokens."""

    step: int = 0  # dropout's masks follow it
    equal_weights: bool = False  # the loss weighs all targets alike, which saves the head a product
    head: Callable[..., Tensor] | None = None  # a `heads.Head`, in place of the targets' log-probs
    real: bool = False  # it holds a step's examples, and is no filler


@dataclass(frozen=True, eq=False)
class Segments:
    """Who attends to whom in a packed batch.

    Segment s owns tokens `query_starts[s]:query_starts[s + 1]`. Its keys are the tokens
    `key_index[key_starts[s]:key_starts[s + 1]]`: its ancestors from position 0, then its own tokens. So attention
    is causal within a segment, aligned at the bottom right. Segments cover the batch, filler included.
    """

    query_starts: Indices
    key_starts: Indices
    key_index: Indices

    def __len__(self) -> int:
        return len(self.query_starts) - 1

    def keys(self, segment: int) -> Indices:
        return self.key_index[self.key_starts[segment] : self.key_starts[segment + 1]]

    @property
    def shares_keys(self) -> bool:
        return len(self.key_index) > self.query_starts[-1]

    @cached_property
    def visible_until(self) -> Indices:
        """Token i attends to token j exactly when `j <= i < visible_until[j]`."""
        until = np.zeros(self.query_starts[-1], dtype=np.int64)
        np.maximum.at(until, self.key_index, np.repeat(self.query_starts[1:], np.diff(self.key_starts)))
        return until

    @cached_property
    def plans(self) -> dict[Any, Any]:
        """Where a kernel keeps what it derives from these segments, to share among the layers."""
        return {}


@dataclass(frozen=True, eq=False)
class BatchImages:
    paths: list[tuple[TokenPath, Indices]]  # those with images, each with the flat index of each of its tokens
    pixels: dict[Image, Any] = field(default_factory=dict)  # futures, from when they load until they are encoded

    @cached_property
    def placed(self) -> list[tuple[ImageSpan, Indices]]:
        """Each image in the batch's order, with its path's places. One that paths share comes once."""
        found = {int(place[span.start]): (span, place) for path, place in self.paths for span in path.images}
        return [found[start] for start in sorted(found)]

    def placeholders(self, token: int) -> list[Indices]:
        """For each of `placed`, the flat indices that its features go to."""
        found = {
            int(place[start]): place[start:end][path.tokens[start:end] == token]
            for path, place in self.paths
            for start, end, _ in path.images
        }
        return [found[start] for start in sorted(found)]


@dataclass(frozen=True, eq=False)
class Batch:
    """Token tensors are `[rows, width]`, with one row when packed. Target tensors are flat."""

    input_ids: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None  # padded layout only
    segments: Segments | None  # packed layout only
    token_example: Tensor  # an example that each token belongs to, or -1 for filler
    token_keys: Tensor  # a hash of the path up to each token, the same in any layout
    target_index: Tensor  # the flat index of the token whose output predicts the target
    target_tokens: Tensor
    target_slot: Tensor  # example * BRANCHES + branch
    target_counts: Tensor  # [examples, BRANCHES]; with fixed shapes, more rows follow, and filler goes to the last
    examples: tuple[int, ...]  # each example's place among the trees of its step
    request: Request = Request()
    images: BatchImages | None = None

    @property
    def tokens(self) -> int:
        return self.input_ids.numel()

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        moved: dict[str, Any] = {
            each.name: to_device(value, device)
            for each in fields(self)
            if isinstance(value := getattr(self, each.name), Tensor)
        }
        return replace(self, **moved)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source alive until an asynchronous copy is done."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class _Placed(NamedTuple):
    shape: tuple[int, int]
    places: list[Indices]  # for each sequence, the flat index of each of its tokens
    segments: Segments | None


def build_batch(trees: Sequence[Tree], packing: Packing, examples: Sequence[int] | None = None) -> Batch:
    """Lay out the trees that `examples` picks (default: all)."""
    examples = range(len(trees)) if examples is None else examples
    owned = [(at, path) for at, index in enumerate(examples) for path in trees[index].paths if len(path.targets)]
    sequences = [packing.inputs(path) for _, path in owned]
    if packing.packed:
        groups = [0 if packing.minimal else owner for owner, _ in owned]
        targets = sum(len(path.targets) for _, path in owned)
        placed = _pack(sequences, groups, *((packing.fixed.width, targets) if packing.fixed else (packing.multiple, 0)))
    else:
        placed = _pad(sequences, packing.fixed)

    size = placed.shape[0] * placed.shape[1]
    ids, positions, keys, owners = np.zeros((4, size), dtype=np.int64)
    owners -= 1
    with_images = []
    for (owner, path), sequence, place in zip(owned, sequences, placed.places, strict=True):
        ids[place], positions[place] = path.tokens[: len(place)], np.arange(len(place))
        keys[place], owners[place] = _hash(sequence), owner
        if path.images and (seen := path.cut(len(place))).images:
            with_images.append((seen, place))
    slots = np.concatenate([np.full(len(path.targets), owner * BRANCHES + path.branch) for owner, path in owned])
    predictors = [
        place[path.targets - 1 + packing.reads_target] for (_, path), place in zip(owned, placed.places, strict=True)
    ]
    count_rows = max(len(examples), packing.fixed.examples) + 1 if packing.fixed else len(examples)
    attended = owners >= 0
    attended[:: placed.shape[1]] = True  # a row of filler must see something

    def grid(values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).view(placed.shape)

    def flat(values: Indices, filler: int = 0) -> Tensor:
        return torch.from_numpy(
            np.pad(values, (0, size - len(values)), constant_values=filler) if packing.fixed else values
        )

    return Batch(
        input_ids=grid(ids),
        position_ids=grid(positions),
        attention_mask=None if packing.packed else grid(attended).long(),
        segments=placed.segments,
        token_example=grid(owners),
        token_keys=grid(keys),
        target_index=flat(np.concatenate(predictors)),
        target_tokens=flat(np.concatenate([path.tokens[path.targets] for _, path in owned])),
        target_slot=flat(slots, count_rows * BRANCHES - 1),
        target_counts=torch.from_numpy(np.bincount(slots, minlength=count_rows * BRANCHES)).view(-1, BRANCHES),
        examples=tuple(examples),
        images=BatchImages(with_images) if with_images else None,
    )


def split(
    trees: Sequence[Tree], packing: Packing, budget: int, examples: Sequence[int] | None = None
) -> list[list[int]]:
    """Group examples into micro-batches of at most `budget` tokens. A longer example runs alone."""
    examples = range(len(trees)) if examples is None else examples
    inputs = {index: [packing.inputs(path) for path in trees[index].paths] for index in examples}
    limit = packing.alone_above
    groups = [[index] for index in examples if limit is not None and trees[index].longest > limit]
    rest = [index for index in examples if limit is None or trees[index].longest <= limit]
    if packing.fixed:
        return groups + _fill_fixed(((index, trees[index]) for index in rest), packing.packed, packing.fixed)
    if packing.packed:  # neighbours in this order share the longest beginnings
        rest.sort(key=lambda index: inputs[index][0].tobytes())
    else:
        rest.sort(key=lambda index: -trees[index].longest)

    group: list[int] = []
    used = keys = 0
    for index in rest:
        alone = trie_size(inputs[index]) if packing.packed else len(inputs[index]) * trees[index].longest
        if not group:
            extra = alone
        elif not packing.packed:
            extra = len(inputs[index]) * trees[group[0]].longest
        elif packing.minimal:
            extra = trie_size(inputs[group[-1]] + inputs[index]) - trie_size(inputs[group[-1]])
        else:
            extra = alone
        own_keys = sum(map(len, inputs[index]))
        crowded = packing.most_copies is not None and keys + own_keys > packing.most_copies * budget
        if group and (used + extra > budget or crowded):
            groups.append(group)
            group, used, keys, extra = [], 0, 0, alone
        group.append(index)
        used, keys = used + extra, keys + own_keys
    return [*groups, group] if group else groups


def _fill_fixed(trees: Iterable[tuple[int, Tree]], packed: bool, fixed: Fixed) -> list[list[int]]:
    """Each batch costs the same however full it is, so the largest examples go first, each to the first with room."""
    capacity = fixed.width if packed else fixed.rows

    def room_for(tree: Tree) -> int:
        if packed:
            return max(tree.size, tree.target_count)
        return len(tree.paths) if tree.longest <= fixed.width else capacity

    groups: list[list[int]] = []
    free: list[int] = []
    for need, index in sorted(((room_for(tree), index) for index, tree in trees), reverse=True):
        open_groups = (at for at, group in enumerate(groups) if need <= free[at] and len(group) < fixed.examples)
        if (at := next(open_groups, len(groups))) == len(groups):
            groups.append([])
            free.append(capacity)
        groups[at].append(index)
        free[at] -= need
    return groups


def _pack(sequences: list[Indices], groups: list[int], multiple: int, least: int) -> _Placed:
    """Lay the trie of each group of sequences end to end, depth first."""
    places: list[Indices] = [np.empty(0, dtype=np.int64)] * len(sequences)
    query_starts, keys = [0], []

    def add_segment(ancestors: Indices, count: int) -> Indices:
        place = np.concatenate([ancestors, np.arange(query_starts[-1], query_starts[-1] + count)])
        if count:
            query_starts.append(query_starts[-1] + count)
            keys.append(place)
        return place

    members: dict[int, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    previous = np.empty(0, dtype=np.int64)
    for indices in members.values():
        for at, shared in depth_first([sequences[index] for index in indices]):
            previous = places[indices[at]] = add_segment(previous[:shared], len(sequences[indices[at]]) - shared)
    add_segment(previous[:0], _round_up(max(query_starts[-1], least), multiple) - query_starts[-1])
    key_starts = np.cumsum([0, *map(len, keys)])
    return _Placed((1, query_starts[-1]), places, Segments(np.array(query_starts), key_starts, np.concatenate(keys)))


def _pad(sequences: list[Indices], fixed: Fixed | None) -> _Placed:
    rows, width = len(sequences), max(map(len, sequences))
    if fixed:
        rows, width = _round_up(rows, fixed.rows), _round_up(width, fixed.width)
    places = [row * width + np.arange(len(tokens)) for row, tokens in enumerate(sequences)]
    return _Placed((rows, width), places, None)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _hash(tokens: Indices) -> Indices:
    mixed = (tokens.astype(np.uint64) + (np.arange(1, len(tokens) + 1, dtype=np.uint64) << np.uint64(32))) * np.uint64(
        0x9E3779B97F4A7C15
    )
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (np.cumsum(mixed) >> np.uint64(33)).astype(np.int64)
