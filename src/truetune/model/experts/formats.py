"""Stacked experts in few bits. An expert is one row of bytes, its codes and then its scales, so any sharding works."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from truetune.model.quantization import import_bitsandbytes

_BLOCKS = {"nf4": 64, "fp4": 64, "mxfp4": 32, "int8": 64}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MOST_AT_ONCE = 2**31 - 1  # older bitsandbytes counts a call's weights in an int32, which wraps in silence
BYTES_A_WEIGHT = {"nf4": 0.5 + 2 / 64, "fp4": 0.5 + 2 / 64, "mxfp4": 0.5 + 2 / 32, "int8": 1 + 2 / 64}


@dataclass(frozen=True)
class PackedFormat:
    """How one stack of experts' matrices is packed."""

    kind: str  # nf4, fp4, mxfp4 or int8
    shape: tuple[int, int]  # of one expert: outputs, inputs
    dtype: torch.dtype  # of the weights, and of their scales

    @property
    def fits(self) -> bool:
        """Whether a matrix of this shape is a whole number of blocks, with its scales aligned."""
        return self.shape[0] * self.shape[1] % (8 * _BLOCKS[self.kind]) == 0

    def pack(self, matrix: Tensor) -> Tensor:
        """Make one expert's row."""
        blocks = matrix.reshape(-1, _BLOCKS[self.kind])
        if self.kind == "int8":
            codes, scales = _pack_int8(blocks)
        elif self.kind == "mxfp4":
            codes, scales = _pack_mxfp4(blocks)
        else:
            codes, state = import_bitsandbytes().functional.quantize_4bit(blocks, blocksize=64, quant_type=self.kind)
            scales = state.absmax
        return torch.cat([codes.flatten(), scales.to(self.dtype).view(torch.uint8)])

    def expand(self, rows: Tensor) -> Tensor:
        """Return the values that some experts' rows stand for, as `[experts, outputs, inputs]`."""
        code_bytes = self.shape[0] * self.shape[1]
        if self.kind != "int8":
            code_bytes //= 2
        codes = rows[:, :code_bytes]
        scales = rows[:, code_bytes:].contiguous().view(self.dtype)
        if self.kind == "int8":
            values = codes.view(torch.int8).to(self.dtype).unflatten(1, (-1, 64)).mul_(scales[..., None] / 127)
        elif self.kind == "mxfp4":
            values = _expand_mxfp4(codes, scales)
        else:
            values = self._expand_4bit(codes, scales)
        return values.reshape(len(rows), *self.shape)

    def _expand_4bit(self, codes: Tensor, scales: Tensor) -> Tensor:
        most = max(_MOST_AT_ONCE // (2 * codes.shape[1]), 1)
        if len(codes) > most:
            values = scales.new_empty(len(codes), *self.shape)
            for some, their_scales, out in zip(codes.split(most), scales.split(most), values.split(most), strict=True):
                out.copy_(self._expand_4bit(some, their_scales).reshape(out.shape))
            return values
        functional = import_bitsandbytes().functional
        shape = torch.Size((scales.numel(), 64))
        state = functional.QuantState(scales.flatten().float(), shape, None, 64, self.kind, self.dtype)
        return functional.dequantize_4bit(codes.reshape(-1, 1), state)


def _pack_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(1).float()
    codes = (blocks / scales[:, None].clamp(min=1e-30) * 127).round()
    return codes.to(torch.int8).view(torch.uint8), scales


def _pack_mxfp4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Values that were expanded from MXFP4 are held exactly."""
    fraction, exponent = torch.frexp(blocks.abs().amax(1).float() / _E2M1[-1])
    scales = torch.exp2((exponent - (fraction == 0.5).int()).float())
    levels = torch.tensor(_E2M1, device=blocks.device)
    midpoints = (levels[1:] + levels[:-1]) / 2
    codes = torch.bucketize(blocks.abs() / scales[:, None], midpoints) + 8 * (blocks < 0)
    return (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8), scales


def _expand_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    pairs = _e2m1_pairs(scales.dtype, codes.device)
    values = pairs.new_empty(*codes.shape, 2)
    for expert, out in zip(codes, values, strict=True):  # the indices take four times the codes' memory
        torch.index_select(pairs, 0, expert.int(), out=out)
    return values.view(len(codes), -1, 32).mul_(scales[..., None])


@cache
def _e2m1_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two values of each byte. Made once, since the host waits for a copy to a GPU."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=dtype, device=device)
    return torch.cartesian_prod(levels, levels)
