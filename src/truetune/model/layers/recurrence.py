"""Convolutions and recurrent layers over a packed batch: a token follows its ancestors, and not its neighbours.

transformers' hybrids call a few functions that their families share, by name. While a packed batch runs, those names
stand for the versions here, which rearrange the tokens and call the model's own function.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truetune.compat import in_torch
from truetune.core.batch import Batch, Segments, to_device

_CONVOLUTION = "causal_conv1d_fn"
_DELTA_RULE = "torch_chunk_gated_delta_rule"
_MAMBA2 = "mamba2_chunk_scan"
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"  # knows no trees; given None, a layer takes its steps one by one
_CHUNK = 64
_SMALLEST_CHUNK = 16
# (inputs [runs, tokens, ...], the runs' first states or None, a chunk's length) -> outputs, and the last states
Scan = Callable[[Sequence[Tensor], Tensor | None, int], tuple[Tensor, Tensor]]
DeltaRuleKernel = Callable[..., tuple[Tensor, Tensor]]  # as fla's `chunk_gated_delta_rule`


class Run(NamedTuple):
    """Tokens that follow each other with no branch between them."""

    start: int
    stop: int
    parent: int | None  # the run that ends in the token before its first
    depth: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class _Swap(NamedTuple):
    """A function that stands in for a global of a model's file."""

    namespace: dict[str, Any]
    name: str
    stand_in: Callable[..., Any]


class _ScanPlan(NamedTuple):
    """How a batch's runs are laid out in groups, each of which is scanned in one call."""

    runs: list[Run]
    groups: list[list[int]]  # indices into `runs`
    sizes: list[int]  # of each group, in tokens with their padding
    spread: Tensor  # the token at each place of the groups; one past the last stands for padding
    kept: Tensor  # each token's place


class TreeRecurrence:
    """Swaps the model's convolutions and scans for those of this file while a batch runs."""

    def __init__(self, model: nn.Module) -> None:
        self._batch: Batch | None = None
        self._kernel: DeltaRuleKernel | None = None
        ours: dict[str, Any] = {_CONVOLUTION: tree_convolution, _MAMBA2: tree_mamba2}
        self._swaps: list[_Swap] = []
        for names in _namespaces(model):
            # A stand-in walks the segments in Python, so compiled blocks must leave it alone.
            found = {name: partial(self._call, ours[name], names[name]) for name in ours.keys() & names.keys()}
            if _DELTA_RULE in names:
                found[_DELTA_RULE] = partial(self._delta_rule, names[_DELTA_RULE], in_torch(names[_DELTA_RULE]))
            self._swaps += [_Swap(names, name, torch.compiler.disable(function)) for name, function in found.items()]
            if _FUSED_MAMBA2 in names:
                self._swaps.append(_Swap(names, _FUSED_MAMBA2, lambda *_, **__: None))

    @contextmanager
    def over(self, batch: Batch | None, kernel: DeltaRuleKernel | None) -> Iterator[None]:
        swaps = self._swaps_for(batch)
        outer_batch = self._batch
        outer_kernel = self._kernel
        originals = [swap.namespace[swap.name] for swap in swaps]
        self._batch = batch
        self._kernel = kernel
        for swap in swaps:
            swap.namespace[swap.name] = swap.stand_in
        try:
            yield
        finally:
            self._batch = outer_batch
            self._kernel = outer_kernel
            for swap, original in zip(swaps, originals, strict=True):
                swap.namespace[swap.name] = original

    def _swaps_for(self, batch: Batch | None) -> list[_Swap]:
        if batch is None:
            return []
        if batch.segments is None:  # padded rows need no tree, only the choice of the delta rule's kernel
            return [swap for swap in self._swaps if swap.name == _DELTA_RULE]
        return self._swaps

    def _call(self, ours: Callable[..., Any], own: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
        if self._batch is None or self._batch.segments is None:
            return own(*arguments, **keywords)
        return ours(own, self._batch.segments, *arguments, **keywords)

    def _delta_rule(self, own: Callable[..., Any], plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """`own` takes fla wherever that is installed. The start-up check's reference must not, even when padded."""
        if self._batch is not None and self._batch.segments is not None:
            return tree_delta_rule(plain, self._kernel, self._batch.segments, *arguments, **keywords)
        if self._batch is None or self._kernel is not None:
            return own(*arguments, **keywords)
        known = inspect.signature(plain).parameters
        return plain(*arguments, **{name: value for name, value in keywords.items() if name in known})


def is_recurrent(model: nn.Module) -> bool:
    """Return whether the model has convolutions or recurrent layers that this module knows."""
    return bool(_namespaces(model))


def has_delta_rule(model: nn.Module) -> bool:
    """Return whether any of the model's layers uses the delta rule."""
    return any(_DELTA_RULE in names for names in _namespaces(model))


def packs_recurrence(model: nn.Module) -> bool:
    """Return whether the model's recurrent layers are all of the kinds that this file knows."""
    scanning = [vars(sys.modules[type(module).__module__]) for module in model.modules() if hasattr(module, "A_log")]
    return is_recurrent(model) and all(names.keys() & {_DELTA_RULE, _MAMBA2} for names in scanning)


def tree_convolution(
    own: Callable[..., Tensor],
    segments: Segments,
    hidden_states: Tensor,
    weight: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """Convolve over a tree of segments.

    Each segment gets its last few ancestors in front of it, or zeros. `hidden_states` is `[1, channels, tokens]`.
    """
    keywords = {name: keywords[name] for name in keywords.keys() & {"bias", "activation", "dilation"}}
    reach = (weight.shape[-1] - 1) * keywords.get("dilation", 1)
    if ("convolution", reach) not in segments.plans:
        segments.plans["convolution", reach] = _send(_with_ancestors(segments, reach), hidden_states.device)
    spread, kept = segments.plans["convolution", reach]
    rows = nn.functional.pad(hidden_states[0].T, (0, 0, 0, 1)).index_select(0, spread)
    return own(rows.T[None], weight, *arguments, **keywords)[0].T.index_select(0, kept).T[None]


def tree_delta_rule(
    plain: Callable[..., Any],
    kernel: DeltaRuleKernel | None,
    segments: Segments,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **keywords: object,
) -> tuple[Tensor, None]:
    """Return the gated delta rule over a tree, by a variable-length `kernel` if there is one, or else by `plain`."""
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": keywords.get("use_qk_l2norm_in_kernel", False)}
    groups = value.shape[2] // key.shape[2]
    if groups > 1:
        query = query.repeat_interleave(groups, 2)
        key = key.repeat_interleave(groups, 2)
    inputs = query, key, value, g, beta
    if kernel is not None:
        return _by_levels(partial(kernel, **options), segments, inputs), None

    def scan(parts: Sequence[Tensor], states: Tensor | None, chunk: int) -> tuple[Tensor, Tensor]:
        return plain(*parts, chunk_size=chunk, initial_state=states, **options)

    return _by_lengths(scan, segments, inputs), None


def tree_mamba2(
    own: Callable[..., Any], segments: Segments, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **keywords: Any
) -> Tensor:
    """Mamba 2's scan over a tree, by the model's `own` function."""
    if keywords.get("z") is not None:
        raise NotImplementedError("its scan has a gate of its own")
    # The step is finished here, so that padding can have a step of 0, which leaves the state as it is.
    if keywords.get("dt_bias") is not None:
        dt = dt + keywords["dt_bias"].to(dt.dtype)
    if keywords.get("dt_softplus"):
        dt = nn.functional.softplus(dt)
    dt = dt.clamp(*keywords.get("dt_limit") or (0.0, None))

    def scan(parts: Sequence[Tensor], states: Tensor | None, chunk: int) -> tuple[Tensor, Tensor]:
        options = {"chunk_size": chunk, "D": keywords.get("D"), "initial_states": states, "return_final_states": True}
        return own(*parts[:2], a, *parts[2:], **options)

    return _by_lengths(scan, segments, (x, dt, b, c))


def runs_of(segments: Segments) -> list[Run]:
    """Cut the segments wherever a branch leaves one. Parents come before their children."""
    token_before: dict[int, int | None] = {}  # by a segment's first token
    for index, (start, stop) in enumerate(pairwise(segments.query_starts.tolist())):
        keys = segments.keys(index)
        ancestors = keys[: len(keys) - (stop - start)]
        token_before[start] = int(ancestors[-1]) if len(ancestors) else None
    branch_points = [token + 1 for token in token_before.values() if token is not None]
    cuts = sorted({*segments.query_starts.tolist(), *branch_points})
    runs: list[Run] = []
    run_ending_in: dict[int | None, int] = {}
    for start, stop in pairwise(cuts):
        parent = run_ending_in.get(token_before.get(start, start - 1))
        run_ending_in[stop - 1] = len(runs)
        depth = 0 if parent is None else runs[parent].depth + 1
        runs.append(Run(start, stop, parent, depth))
    return runs


def _by_lengths(scan: Scan, segments: Segments, inputs: Sequence[Tensor]) -> Tensor:
    """Runs of one depth that fill the same number of chunks go together, padded with tokens that change no state."""

    def padded(run: Run) -> int:
        if run.length > _CHUNK:
            return run.length + -run.length % _CHUNK
        next_power_of_two = 1 << (run.length - 1).bit_length()
        return max(next_power_of_two, _SMALLEST_CHUNK)

    def group(parts: list[Tensor], states: Tensor | None, runs: list[Run]) -> tuple[Tensor, Tensor]:
        width = padded(runs[0])
        outputs, states = scan([part.unflatten(0, (len(runs), width)) for part in parts], states, min(width, _CHUNK))
        return outputs.flatten(0, 1), states

    return _scan_tree(group, segments, inputs, padded)


def _by_levels(kernel: Callable[..., Any], segments: Segments, inputs: Sequence[Tensor]) -> Tensor:
    """All the runs of one depth in one call of a variable-length kernel."""

    def group(parts: list[Tensor], states: Tensor | None, runs: list[Run]) -> tuple[Tensor, Tensor]:
        key = ("bounds", runs[0])
        if key not in segments.plans:  # the same tensors, since fla caches by identity
            bounds = torch.from_numpy(np.cumsum([0, *(run.length for run in runs)]))
            # With the host's copy, fla need not read them back from the device.
            segments.plans[key] = {"cu_seqlens": to_device(bounds, parts[0].device), "cu_seqlens_cpu": bounds}
        query, keys, value, g, beta = (part[None] for part in parts)
        outputs, states = kernel(query, keys, value, g=g, beta=beta, initial_state=states, **segments.plans[key])
        return outputs[0], states

    return _scan_tree(group, segments, inputs, None)


def _scan_tree(
    scan: Callable[[list[Tensor], Tensor | None, list[Run]], tuple[Tensor, Tensor]],
    segments: Segments,
    inputs: Sequence[Tensor],
    padded: Callable[[Run], int] | None,
) -> Tensor:
    """Scan groups of runs, each run from its parent's last state. Inputs and the output are `[1, tokens, ...]`."""
    name = ("scan", padded is None)
    if name not in segments.plans:
        segments.plans[name] = _grouped(segments, padded, inputs[0].device)
    runs, groups, sizes, spread, kept = segments.plans[name]
    pieces = [
        torch.cat([part[0], torch.zeros_like(part[0, :1])]).index_select(0, spread).split(sizes) for part in inputs
    ]
    outputs = []
    last: dict[int, Tensor] = {}
    for group, *parts in zip(groups, *pieces, strict=True):
        members = [runs[index] for index in group]
        first = None
        if members[0].parent is not None:
            first = torch.stack([last[run.parent] for run in members])
        output, states = scan(parts, first, members)
        outputs.append(output)
        last.update(zip(group, states.unbind(), strict=True))
    return torch.cat(outputs).index_select(0, kept)[None]


def _grouped(segments: Segments, padded: Callable[[Run], int] | None, device: torch.device) -> _ScanPlan:
    """Group the runs by depth, and by their `padded` length where they are padded."""
    runs = runs_of(segments)
    tokens = int(segments.query_starts[-1])
    members: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        members[run.depth, padded(run) if padded else 0].append(index)
    groups = [members[key] for key in sorted(members)]

    def laid_out(run: Run) -> np.ndarray:
        padding = padded(run) - run.length if padded else 0
        return np.pad(np.arange(run.start, run.stop), (0, padding), constant_values=tokens)

    places = [np.concatenate([laid_out(runs[index]) for index in group]) for group in groups]
    spread = np.concatenate(places)
    kept = np.argsort(spread, kind="stable")[:tokens]
    return _ScanPlan(runs, groups, [len(each) for each in places], *_send([spread, kept], device))


def _with_ancestors(segments: Segments, reach: int) -> list[np.ndarray]:
    """The token at each place of the longer row, where one past the last stands for zeros; and each token's place."""
    tokens = int(segments.query_starts[-1])
    owned = np.diff(segments.query_starts)
    zeros = np.full(reach, tokens)
    spread = [np.concatenate([zeros, segments.keys(at)])[-count - reach :] for at, count in enumerate(owned)]
    return [np.concatenate(spread), np.arange(tokens) + reach * np.repeat(np.arange(1, len(owned) + 1), owned)]


def _send(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    return [to_device(torch.from_numpy(array), device) for array in arrays]


def _namespaces(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of the model's own files that have a causal convolution."""
    owners = {
        type(module).__module__
        for module in model.modules()
        if any(type(child) is nn.Conv1d for child in module.children())
    }
    namespaces = [vars(sys.modules[owner]) for owner in sorted(owners)]
    return [names for names in namespaces if _CONVOLUTION in names]
