"""How the start-up check runs its reference: in fp32 whatever the weights are stored in, and with fixed experts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truetune.compat import dispatch_mode, writes_to_arguments
from truetune.core.batch import Batch
from truetune.kernels.fast_path import assign
from truetune.model.scorer import Scorer

_HALF = (torch.bfloat16, torch.float16)
_MOST_UPCAST = 1 << 26  # values of one matrix at a time
_COMPARED_TOKENS = 32  # at each end of the batch, by whose scores a recomputed call is recognised


@contextmanager
def in_fp32(scorer: Scorer) -> Iterator[None]:
    """Run the model in fp32 inside the block, without a copy of its weights."""
    with ExitStack() as stack:
        stack.callback(assign(scorer, "dtype", torch.float32))
        for module in scorer.modules():
            if getattr(module, "compute_dtype", None) in _HALF:  # a 4-bit layer
                stack.callback(assign(module, "compute_dtype", torch.float32))
        embedding = scorer.base.get_input_embeddings()
        stack.enter_context(embedding.register_forward_hook(lambda _module, _inputs, output: output.float()))
        with dispatch_mode(_with_upcasts):
            yield


@contextmanager
def with_rounding_noise(scorer: Scorer) -> Iterator[None]:
    """Add a rounding's worth of noise to the embeddings inside the block."""
    size = torch.finfo(scorer.dtype).eps

    def jitter(_module: object, _inputs: object, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return (output * (1 + size * noise.to(output.device))).to(output.dtype)

    with scorer.base.get_input_embeddings().register_forward_hook(jitter):
        yield


def _with_upcasts(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Upcast a weight where it meets fp32 activations. That is below autograd, which so keeps no copy of it."""
    dtypes = {value.dtype for value in arguments if isinstance(value, Tensor)}
    is_mixed = torch.float32 in dtypes and len(dtypes) > 1
    if not is_mixed or operator.namespace != "aten" or writes_to_arguments(operator):
        return operator(*arguments, **keywords)
    if operator is torch.ops.aten.mm.default and arguments[1].numel() > _MOST_UPCAST:
        return _product_in_parts(*arguments)
    return operator(*map(_upcast, arguments), **keywords)


def _upcast(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    return value


def _product_in_parts(left: Tensor, right: Tensor) -> Tensor:
    left = left.float()
    columns = max(_MOST_UPCAST // len(right), 1)
    return torch.cat([left @ part.float() for part in right.split(columns, 1)], 1)


class PinnedRouting(TorchFunctionMode):
    """Gives each token the experts that it had in the first pass.

    Rounding can tip a router's top-k, which changes the result by more than most wrong kernels do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []  # of the first pass, by call: [tokens, k]
        self.recomputing = False  # calls now repeat those of the forward pass, in another order
        self._places: dict[int, int] = {}  # in the first pass, by the hash of a token's path
        self._rows: Tensor | None = None  # those places for the batch in hand, or -1
        self._tokens = 0
        self._scores: list[tuple[Tensor, int]] = []  # and the k, of each call of the forward pass in hand
        self._entered = False

    @contextmanager
    def over(self, scorer: Scorer, batch: Batch) -> Iterator[None]:
        """Pin the choices wherever the model runs on `batch`, which includes what a backward pass recomputes."""
        keys = batch.token_keys.flatten().tolist()
        self._tokens = len(keys)
        self._scores = []
        self.recomputing = False
        if self._places:
            self._rows = torch.tensor([self._places.get(key, -1) for key in keys], device=batch.token_keys.device)
        else:
            self._places = {key: place for place, key in enumerate(keys)}
        with scorer.around_model(self._active):
            yield

    @contextmanager
    def _active(self) -> Iterator[None]:
        if self._entered:
            yield
            return
        self._entered = True
        try:
            with self:
                yield
        finally:
            self._entered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.topk or func is Tensor.topk:
            return self._top_k(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable
    def _top_k(
        self, func: Callable[..., Any], input: Tensor, k: int, dim: int = -1, *args: object, **kwargs: object
    ) -> Any:
        own = func(input, k, dim, *args, **kwargs)
        by_token = self._tokens in (input.shape[:1].numel(), input.shape[:-1].numel())
        if input.dim() < 2 or dim % input.dim() != input.dim() - 1 or not by_token:
            return own
        indices = own.indices.reshape(self._tokens, -1)
        call = self._number_of_call(input, k)
        if self._rows is None:
            if not self.recomputing:
                self.choices.append(indices.clone())
            return own
        if call >= len(self.choices) or self.choices[call].shape[1] != indices.shape[1]:
            return own
        pinned = self.choices[call][self._rows]
        known = (self._rows[:, None] >= 0) & (pinned < input.shape[-1])
        indices = torch.where(known, pinned, indices).view(own.indices.shape)
        return type(own)((input.gather(-1, indices), indices))

    def _number_of_call(self, input: Tensor, k: int) -> int:
        """Count the calls of the forward pass. A recomputed call has the number of the one with the same scores.

        A router with one group of experts, such as GLM's, ranks the same scores twice, with another `k`.
        """
        scores = input.detach().reshape(self._tokens, -1)
        scores = torch.cat([scores[:_COMPARED_TOKENS], scores[-_COMPARED_TOKENS:]]).float().nan_to_num(0, 0, 0)
        if not self.recomputing:
            self._scores.append((scores, k))
            return len(self._scores) - 1
        distances = {
            call: float((earlier - scores).abs().sum())
            for call, (earlier, earlier_k) in enumerate(self._scores)
            if earlier.shape == scores.shape and earlier_k == k
        }
        return min(distances, key=distances.__getitem__, default=len(self.choices))
