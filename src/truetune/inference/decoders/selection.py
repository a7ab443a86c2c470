"""What the sampler needs of a decoder, and the choice of the fastest that gives the model's own logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from truetune.errors import first_line, lost_gpu
from truetune.inference.decoders import cpu
from truetune.inference.decoders.attention import FlashDecoding, gathered_attention
from truetune.inference.decoders.continuous import ContinuousDecoder
from truetune.inference.decoders.cuda_graphs import GraphedStep
from truetune.inference.decoders.kv_cache import KVCache
from truetune.inference.decoders.passes import DecoderPasses, Step
from truetune.inference.decoders.stock import StockDecoder
from truetune.inference.sampling import Prompt, Rollout, Sampling
from truetune.kernels.cpu import native
from truetune.kernels.cpu.attention import native_attention
from truetune.kernels.cpu.build import Unavailable
from truetune.kernels.cpu.product import beats_torch
from truetune.model.capabilities import why_not_packed
from truetune.model.layers.attention import plain_attention
from truetune.model.layers.recurrence import is_recurrent
from truetune.model.precision import product_dtype

# Of the logits' spread. Rounding gives about a hundredth of the first, and a fifth of the second.
_EXACT = 1e-3
_ROUNDED = 0.1
_PROMPTS = ((31, 17, 58, 40), (31, 17, 58, 40), (23, 61), (31, 17, 9, 12))
_TOKENS = 4


class Decoder(Protocol):
    """It forgets a rollout once that is `done`."""

    def add(self, rollouts: list[Rollout]) -> None:
        """Take on the rollouts of one prompt."""

    def step(self) -> tuple[list[Rollout], Tensor]:
        """Return some of its rollouts, and the logits of each one's next token. Those last until the next step."""


@dataclass(frozen=True)
class Choice:
    """The decoder that was chosen."""

    name: str = "the model's own cache"
    continuous: Callable[[int], ContinuousDecoder] | None = None  # from the most rows
    pads: bool = False  # the model's own cache can take prompts of different lengths at once
    rejections: tuple[str, ...] = ()  # why faster ones are not used


def choose(model: PreTrainedModel, packs: bool) -> Choice:
    """Return the first decoder that agrees with the model. Without `packs`, it is known to take no packed tokens."""
    probe = _Probe(model)
    reason = _why_only_stock(model, packs)
    if reason:
        return Choice(pads=_can_pad(model, probe), rejections=(reason,))
    rejections: list[str] = []
    for name, passes, make_step in _candidates(model):
        try:
            continuous = partial(ContinuousDecoder, passes, passes.layers(), make_step)
            decoder = continuous(len(probe.sequences))
            decoder.remembered = 1
            reason = probe.mismatch(decoder)
        except Exception as error:  # a model's own code can raise anything
            if lost_gpu(error):  # every other decoder would fail too
                raise
            reason = first_line(error)
        if reason is None:
            return Choice(name, continuous, rejections=tuple(rejections))
        rejections.append(f"with {name}, {reason}")
    return Choice(pads=_can_pad(model, probe), rejections=tuple(rejections))


def _why_only_stock(model: PreTrainedModel, packs: bool) -> str | None:
    if is_recurrent(model):
        return "its recurrent layers keep a state"
    reason = why_not_packed(model)
    if not reason and not packs:
        return "its batches are padded"
    return reason


def _can_pad(model: PreTrainedModel, probe: "_Probe") -> bool:
    try:
        return probe.mismatch(StockDecoder(model, len(probe.sequences), True, None)) is None
    except Exception:  # a model's own code can raise anything
        return False


def _candidates(model: PreTrainedModel) -> Iterator[tuple[str, DecoderPasses, Callable[[KVCache, int], Step]]]:
    portable = DecoderPasses(model, plain_attention, gathered_attention)
    device = portable.device
    dtype = _dtype(model)
    if device.type == "cpu" and dtype in native.DTYPES and _has_native_kernels():
        passes = DecoderPasses(model, native_attention, cpu.native_decoding)
        if beats_torch(dtype):
            yield "fused CPU kernels", passes, partial(cpu.fused_step, passes)
        yield "native attention", passes, passes.eager_step
    if device.type == "cuda":
        from truetune.kernels.cuda.attention import FusedAttention

        sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
        if dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8:
            passes = DecoderPasses(model, FusedAttention(), FlashDecoding())
            if not sharded:
                yield "flash attention in CUDA graphs", passes, partial(GraphedStep, passes)
            yield "flash attention", passes, passes.eager_step
        if not sharded:
            yield "CUDA graphs", portable, partial(GraphedStep, portable)
    yield "portable attention", portable, portable.eager_step


def _has_native_kernels() -> bool:
    try:
        native.library()
    except Unavailable:
        return False
    return True


def _dtype(model: PreTrainedModel) -> torch.dtype:
    return product_dtype(model.get_input_embeddings().weight)


class _Probe:
    """Prompts whose completions are given. One has two, and the last comes late and begins as that one does."""

    def __init__(self, model: PreTrainedModel) -> None:
        table = model.get_input_embeddings().weight
        self.prompts = [Prompt([token % len(table) for token in ids]) for ids in _PROMPTS]
        self.sequences = [
            [*prompt.ids, *((45 + 7 * row + 3 * at) % len(table) for at in range(_TOKENS))]
            for row, prompt in enumerate(self.prompts)
        ]
        width = max(map(len, self.sequences))
        ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in self.sequences], device=table.device)
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True).logits
        self._expected = _centred([logits[row, len(p.ids) - 1 :][:_TOKENS] for row, p in enumerate(self.prompts)])
        exact = _dtype(model) == torch.float32 and torch.get_float32_matmul_precision() == "highest"
        if exact and not getattr(model, "is_quantized", False):
            self._tolerance = _EXACT
        else:
            self._tolerance = _ROUNDED

    def mismatch(self, decoder: Decoder) -> str | None:
        """Return how the decoder's logits differ from the model's own, if they do."""
        rollouts = [Rollout(prompt, 0, Sampling(), _TOKENS, 0) for prompt in self.prompts]
        found: dict[Rollout, list[Tensor]] = {rollout: [] for rollout in rollouts}
        decoder.add(rollouts[:2])
        decoder.add(rollouts[2:3])
        late = rollouts[3:]
        while not all(rollout.done for rollout in rollouts):
            for rollout, logits in zip(*decoder.step(), strict=True):
                found[rollout].append(logits.clone())
                rollout.completion.ids.append(self.sequences[rollouts.index(rollout)][rollout.length])
                rollout.done = len(found[rollout]) == _TOKENS
            if late:
                decoder.add([late.pop()])
        difference = _centred([torch.stack(rows) for rows in found.values()]) - self._expected
        error = float((difference.norm(dim=1) / self._expected.norm(dim=1).clamp(min=1e-12)).mean())
        if error <= self._tolerance:
            return None
        return f"logits differ from the model's own by {error:.1%}"


def _centred(parts: list[Tensor]) -> Tensor:
    logits = torch.cat(parts).float().clamp(min=-1e4)  # some models forbid tokens by the lowest float
    return logits - logits.mean(1, keepdim=True)
