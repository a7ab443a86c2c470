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
    # Padding brings every tensor to this shape. An example too large for it gets a multiple of it.
    fixed: Fixed | None = None
    # A classifier reads the model's output at a marked token. A language model predicts it from the one before.
    reads_target: bool = False

    def inputs(self, path: TokenPath) -> Indices:
        """Return the keys of the tokens that the model has to read."""
        if not self.minimal:
            return path.keys
        return path.keys[: len(path.context) + self.reads_target]


@dataclass(frozen=True)
class Request:
    """What is asked of a pass, besides its tokens."""

    step: int = 0  # dropout's masks follow it
    equal_weights: bool = False  # the loss weighs all targets alike, which saves the head a product
    head: Callable[..., Tensor] | None = None  # a `Head`, in place of the targets' log-probs
    real: bool = False  # it holds a step's examples, and is no dummy batch


@dataclass(frozen=True, eq=False)
class Segments:
    """Who attends to whom in a packed batch.

    Segment s owns tokens `query_starts[s]:query_starts[s + 1]`. Its keys are the tokens
    `key_index[key_starts[s]:key_starts[s + 1]]`: its ancestors from position 0, then its own tokens. So attention
    is causal within a segment, aligned at the bottom right. Segments cover the batch, padding included.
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
    """A batch's images, and where their tokens lie."""

    paths: list[tuple[TokenPath, Indices]]  # those with images, each with the flat index of each of its tokens
    pixels: dict[Image, Any] = field(default_factory=dict)  # futures, from when they load until they are encoded

    @cached_property
    def placed(self) -> list[tuple[ImageSpan, Indices]]:
        """Each image in the batch's order, with its path's places. One that paths share comes once."""
        found = {int(place[span.start]): (span, place) for path, place in self.paths for span in path.images}
        return [found[start] for start in sorted(found)]

    def placeholders(self, token: int) -> list[Indices]:
        """Return, for each of `placed`, the flat indices that its features go to."""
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
    token_example: Tensor  # an example that each token belongs to, or -1 for padding
    token_keys: Tensor  # a hash of the path up to each token, the same in any layout
    target_index: Tensor  # the flat index of the token whose output predicts the target
    target_tokens: Tensor
    target_slot: Tensor  # example * BRANCHES + branch
    target_counts: Tensor  # [examples, BRANCHES]; with fixed shapes, more rows follow, and padding goes to the last
    examples: tuple[int, ...]  # each example's place among the trees of its step
    request: Request = Request()
    images: BatchImages | None = None

    @property
    def tokens(self) -> int:
        return self.input_ids.numel()

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        moved: dict[str, Any] = {
            name: to_device(value, device) for name, value in values.items() if isinstance(value, Tensor)
        }
        return replace(self, **moved)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor, without waiting on CUDA, which alone keeps the source alive until the copy is done."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _Placed(NamedTuple):
    shape: tuple[int, int]
    places: list[Indices]  # for each sequence, the flat index of each of its tokens
    segments: Segments | None


class _Owned(NamedTuple):
    owner: int  # its example's place in the batch
    path: TokenPath


def build_batch(trees: Sequence[Tree], packing: Packing, examples: Sequence[int] | None = None) -> Batch:
    """Lay out the trees that `examples` picks (default: all)."""
    if examples is None:
        examples = range(len(trees))
    owned = [
        _Owned(owner, path) for owner, index in enumerate(examples) for path in trees[index].paths if len(path.targets)
    ]
    sequences = [packing.inputs(path) for _, path in owned]
    placed = _place(owned, sequences, packing)

    rows, width = placed.shape
    size = rows * width
    ids = np.zeros(size, dtype=np.int64)
    positions = np.zeros(size, dtype=np.int64)
    keys = np.zeros(size, dtype=np.int64)
    owners = np.full(size, -1, dtype=np.int64)
    predictors = []
    with_images = []
    for (owner, path), sequence, place in zip(owned, sequences, placed.places, strict=True):
        ids[place] = path.tokens[: len(place)]
        positions[place] = np.arange(len(place))
        keys[place] = _hash(sequence)
        owners[place] = owner
        predictors.append(place[path.targets - 1 + packing.reads_target])
        if path.images:
            seen = path.cut(len(place))
            if seen.images:
                with_images.append((seen, place))
    attended = owners >= 0
    attended[::width] = True  # a row of padding must see something

    slots = np.concatenate([np.full(len(path.targets), owner * BRANCHES + path.branch) for owner, path in owned])
    count_rows = len(examples)
    if packing.fixed:
        count_rows = max(count_rows, packing.fixed.examples) + 1

    def grid(values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).view(placed.shape)

    def flat(values: Indices, padding: int = 0) -> Tensor:
        if packing.fixed:
            values = np.pad(values, (0, size - len(values)), constant_values=padding)
        return torch.from_numpy(values)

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


def _place(owned: list[_Owned], sequences: list[Indices], packing: Packing) -> _Placed:
    if not packing.packed:
        return _pad(sequences, packing.fixed)
    groups = [0 if packing.minimal else owner for owner, _ in owned]
    if packing.fixed:
        targets = sum(len(path.targets) for _, path in owned)
        return _pack(sequences, groups, packing.fixed.width, least=targets)
    return _pack(sequences, groups, packing.multiple, least=0)


def split(
    trees: Sequence[Tree], packing: Packing, budget: int, examples: Sequence[int] | None = None
) -> list[list[int]]:
    """Group examples into micro-batches of at most `budget` tokens. A longer example runs alone."""
    if examples is None:
        examples = range(len(trees))
    alone = []
    rest = []
    for index in examples:
        if packing.alone_above is not None and trees[index].longest > packing.alone_above:
            alone.append([index])
        else:
            rest.append(index)
    if packing.fixed:
        return alone + _fill_fixed(((index, trees[index]) for index in rest), packing.packed, packing.fixed)
    return alone + _fill_budget(trees, rest, packing, budget)


def _fill_budget(trees: Sequence[Tree], examples: list[int], packing: Packing, budget: int) -> list[list[int]]:
    inputs = {index: [packing.inputs(path) for path in trees[index].paths] for index in examples}
    if packing.packed:  # neighbours in this order share the longest beginnings
        examples = sorted(examples, key=lambda index: inputs[index][0].tobytes())
    else:
        examples = sorted(examples, key=lambda index: -trees[index].longest)

    def added_tokens(index: int, group: list[int]) -> int:
        if not packing.packed:
            widest = group[0] if group else index
            return len(inputs[index]) * trees[widest].longest
        if group and packing.minimal:
            neighbour = inputs[group[-1]]
            return trie_size(neighbour + inputs[index]) - trie_size(neighbour)
        return trie_size(inputs[index])

    groups: list[list[int]] = []
    tokens = 0  # of the last group
    keys = 0
    for index in examples:
        own_keys = sum(map(len, inputs[index]))
        if groups:
            tokens += added_tokens(index, groups[-1])
            keys += own_keys
            crowded = packing.most_copies is not None and keys > packing.most_copies * budget
            if tokens <= budget and not crowded:
                groups[-1].append(index)
                continue
        groups.append([index])
        tokens = added_tokens(index, [])
        keys = own_keys
    return groups


def _fill_fixed(trees: Iterable[tuple[int, Tree]], packed: bool, fixed: Fixed) -> list[list[int]]:
    """Each batch costs the same however full it is, so the largest examples go first, each to the first with room."""
    capacity = fixed.width if packed else fixed.rows

    def room_for(tree: Tree) -> int:
        if packed:
            return max(tree.size, tree.target_count)
        if tree.longest > fixed.width:
            return capacity
        return len(tree.paths)

    groups: list[list[int]] = []
    free: list[int] = []
    for need, index in sorted(((room_for(tree), index) for index, tree in trees), reverse=True):
        with_room = (at for at, group in enumerate(groups) if need <= free[at] and len(group) < fixed.examples)
        chosen = next(with_room, len(groups))
        if chosen == len(groups):
            groups.append([])
            free.append(capacity)
        groups[chosen].append(index)
        free[chosen] -= need
    return groups


def _pack(sequences: list[Indices], groups: list[int], multiple: int, least: int) -> _Placed:
    """Lay the trie of each group of sequences end to end, depth first, and pad to a multiple that holds `least`."""
    places: list[Indices] = [np.empty(0, dtype=np.int64)] * len(sequences)
    query_starts = [0]
    keys = []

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
            index = indices[at]
            places[index] = add_segment(previous[:shared], len(sequences[index]) - shared)
            previous = places[index]
    add_segment(previous[:0], _round_up(max(query_starts[-1], least), multiple) - query_starts[-1])
    key_starts = np.cumsum([0, *map(len, keys)])
    return _Placed((1, query_starts[-1]), places, Segments(np.array(query_starts), key_starts, np.concatenate(keys)))


def _pad(sequences: list[Indices], fixed: Fixed | None) -> _Placed:
    rows = len(sequences)
    width = max(map(len, sequences))
    if fixed:
        rows = _round_up(rows, fixed.rows)
        width = _round_up(width, fixed.width)
    places = [row * width + np.arange(len(tokens)) for row, tokens in enumerate(sequences)]
    return _Placed((rows, width), places, None)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _hash(tokens: Indices) -> Indices:
    """Return a hash of each beginning of the sequence: a running sum of tokens mixed with their positions."""
    positions = np.arange(1, len(tokens) + 1, dtype=np.uint64)
    mixed = (tokens.astype(np.uint64) + (positions << np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (np.cumsum(mixed) >> np.uint64(33)).astype(np.int64)
