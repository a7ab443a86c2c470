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
    kind: str
    shape: tuple[int, int]  # of one expert: outputs, inputs
    dtype: torch.dtype  # of the weights, and of their scales

    @property
    def fits(self) -> bool:
        return self.shape[0] * self.shape[1] % (8 * _BLOCKS[self.kind]) == 0

    def pack(self, matrix: Tensor) -> Tensor:
        """One expert's row. MXFP4 holds the values that it was expanded to exactly."""
        blocks = matrix.reshape(-1, _BLOCKS[self.kind])
        largest = blocks.abs().amax(1).float()
        if self.kind == "int8":
            scales = largest
            codes = (blocks / scales[:, None].clamp(min=1e-30) * 127).round().to(torch.int8).view(torch.uint8)
        elif self.kind == "mxfp4":
            fraction, exponent = torch.frexp(largest / _E2M1[-1])
            scales = torch.exp2((exponent - (fraction == 0.5).int()).float())
            levels = torch.tensor(_E2M1, device=matrix.device)
            codes = torch.bucketize(blocks.abs() / scales[:, None], (levels[1:] + levels[:-1]) / 2) + 8 * (blocks < 0)
            codes = (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8)
        else:
            codes, state = import_bitsandbytes().functional.quantize_4bit(blocks, blocksize=64, quant_type=self.kind)
            scales = state.absmax
        return torch.cat([codes.flatten(), scales.to(self.dtype).view(torch.uint8)])

    def expand(self, rows: Tensor) -> Tensor:
        """`[experts, outputs, inputs]`."""
        size = self.shape[0] * self.shape[1] // (1 if self.kind == "int8" else 2)
        codes, scales = rows[:, :size], rows[:, size:].contiguous().view(self.dtype)
        if self.kind == "int8":
            values = codes.view(torch.int8).to(self.dtype).unflatten(1, (-1, 64)).mul_(scales[..., None] / 127)
        elif self.kind == "mxfp4":
            pairs = _e2m1_pairs(self.dtype, rows.device)
            values = pairs.new_empty(len(rows), size, 2)
            for expert, out in zip(codes, values, strict=True):  # the indices take four times the codes' memory
                torch.index_select(pairs, 0, expert.int(), out=out)
            values = values.view(len(rows), -1, 32).mul_(scales[..., None])
        elif len(rows) > (most := max(_MOST_AT_ONCE // (2 * size), 1)):
            values = scales.new_empty(len(rows), *self.shape)
            for some, out in zip(rows.split(most), values.split(most), strict=True):
                out.copy_(self.expand(some))
        else:
            functional, shape = import_bitsandbytes().functional, torch.Size((scales.numel(), 64))
            state = functional.QuantState(scales.flatten().float(), shape, None, 64, self.kind, self.dtype)
            values = functional.dequantize_4bit(codes.reshape(-1, 1), state)
        return values.reshape(len(rows), *self.shape)


@cache
def _e2m1_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two values of each byte. Made once, since the host waits for a copy to a GPU."""
    levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], dtype=dtype, device=device)
    return torch.cartesian_prod(levels, levels)
