"""FlashAttention 3 and 4, from their own packages. PyTorch's variable-length kernel is version 2, even on Hopper.

They are called directly. `torch.nn.attention.activate_flash_attention_impl` would also give them every other call in
the process, such as the sampler's and a vision tower's, which no check has compared.
"""

import importlib
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from truetune.kernels.cuda.attention import fast_path, varlen_attention
from truetune.kernels.fast_path import FastPath, falls_back_to
from truetune.model.layers.attention import AttentionCall, Kernel


class Release(NamedTuple):
    name: str
    module: str
    generations: tuple[int, ...]  # of the cards that it is written for
    no_limit: int | None  # its value for a side of the window that is open


# Where both are installed, the second is timed against the first.
_RELEASES = (
    Release("FlashAttention 3", "flash_attn_interface", (9,), -1),
    Release("FlashAttention 4", "flash_attn.cute", (9, 10), None),
)


def fast_paths(generation: int) -> list[FastPath]:
    """Return a path for each release that is installed and suits the card. Its first call imports it."""
    releases = [release for release in _RELEASES if generation in release.generations and _is_installed(release)]
    return [fast_path(release.name, flash_kernel=_kernel(release)) for release in releases]


def _is_installed(release: Release) -> bool:
    try:
        return find_spec(release.module) is not None
    except Exception:  # the package around it is missing, or is built for another torch
        return False


def _kernel(release: Release) -> Kernel:
    def as_torchs(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *bounds: object,
        scale: float,
        window_size: tuple[int, int],
        **_: object,
    ) -> Tensor:
        query_starts, key_starts, most_queries, most_keys = bounds
        left, _right = window_size
        result = importlib.import_module(release.module).flash_attn_varlen_func(
            query,
            key,
            value,
            cu_seqlens_q=query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=most_queries,
            max_seqlen_k=most_keys,
            softmax_scale=scale,
            causal=True,
            window_size=(release.no_limit, release.no_limit) if left < 0 else (left, 0),
        )
        return result[0] if isinstance(result, tuple) else result

    @torch.compiler.disable
    @falls_back_to(varlen_attention, release.name)
    def attend(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        return varlen_attention(query, key, value, call, as_torchs)

    return attend
