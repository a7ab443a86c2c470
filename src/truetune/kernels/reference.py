"""How the start-up check runs its reference: in fp32 whatever the weights are stored in, and with fixed experts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from truetune.core.batch import Batch
from truetune.kernels.fast_path import assign
from truetune.model.scorer import Scorer

_HALF = (torch.bfloat16, torch.float16)
_MOST_UPCAST = 1 << 26  # values of one matrix at a time


@contextmanager
def in_fp32(scorer: Scorer) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(assign(scorer, "dtype", torch.float32))
        for module in scorer.modules():
            if getattr(module, "compute_dtype", None) in _HALF:  # a 4-bit layer
                stack.callback(assign(module, "compute_dtype", torch.float32))
        embedding = scorer.base.get_input_embeddings()
        stack.enter_context(embedding.register_forward_hook(lambda _module, _inputs, output: output.float()))
        with _Upcast():
            yield


class _Upcast(TorchDispatchMode):
    """Upcasts a weight where it meets fp32 activations. That is below autograd, which so keeps no copy of it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {value.dtype for value in args if isinstance(value, Tensor)}
        if torch.float32 in dtypes and len(dtypes) > 1 and func.namespace == "aten" and not func._schema.is_mutable:
            if func is torch.ops.aten.mm.default and args[1].numel() > _MOST_UPCAST:
                left, columns = args[0].float(), max(_MOST_UPCAST // len(args[1]), 1)
                return torch.cat([left @ part.float() for part in args[1].split(columns, 1)], 1)
            args = [value.float() if isinstance(value, Tensor) and value.dtype in _HALF else value for value in args]
        return func(*args, **kwargs or {})


class PinnedRouting(TorchFunctionMode):
    """Gives each token the experts that it had in the first pass.

    Rounding can tip a router's top-k, which changes the result by more than most faults do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []  # of the first pass, by call: [tokens, ..., k]
        self._places: dict[int, int] = {}  # in the first pass, by the hash of a token's path
        self._rows: Tensor | None = None  # those places for the batch in hand, or -1
        self._tokens = self._calls = 0

    def over(self, batch: Batch) -> "PinnedRouting":
        keys = batch.token_keys.flatten().tolist()
        self._tokens, self._calls = len(keys), 0
        if self._places:
            self._rows = torch.tensor([self._places.get(key, -1) for key in keys], device=batch.token_keys.device)
        else:
            self._places = {key: place for place, key in enumerate(keys)}
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.topk or func is Tensor.topk:
            return self._top_k(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable
    def _top_k(self, func: Callable[..., Any], input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
        own = func(input, k, dim, *args, **kwargs)
        by_token = self._tokens in (input.shape[:1].numel(), input.shape[:-1].numel())
        if input.dim() < 2 or dim % input.dim() != input.dim() - 1 or not by_token:
            return own
        indices = own.indices.reshape(self._tokens, -1)
        self._calls += 1
        if self._rows is None:
            self.choices.append(indices.clone())
            return own
        if self._calls > len(self.choices) or (first := self.choices[self._calls - 1]).shape[1] != indices.shape[1]:
            return own
        pinned = first[self._rows]
        known = (self._rows[:, None] >= 0) & (pinned < input.shape[-1])
        indices = torch.where(known, pinned, indices).view(own.indices.shape)
        return type(own)((input.gather(-1, indices), indices))
