"""One root module around any causal LM: a batch in, the log-probabilities of its targets out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truetune.batch import Batch, Layout
from truetune.model import attention
from truetune.model.capabilities import own_attention
from truetune.model.dropout import KeyedDropout
from truetune.model.head import HeadCall, HeadKernel, LogitTransform, linear_head, module_head, pick


class Scores(NamedTuple):
    log_probs: Tensor  # [examples, branches], summed over the targets
    each: Tensor  # [targets]
    balance: Tensor | None = None  # [examples]: the experts' balance loss, times its coefficient


class Scorer(nn.Module):
    """Starts out as the model's own forward on padded batches. The start-up check turns on what it proves equal."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        super().__init__()
        self.model = model
        self.device, self.dtype = device, dtype
        self.layout = Layout(packed=False)
        self.transform: LogitTransform | None = None  # None: read the model's own logits
        self.attention: attention.Kernel = attention.plain_attention
        self.head_kernel: HeadKernel = linear_head
        self.padded_attention = own_attention(self.base)
        self.dropout = KeyedDropout(self.base, seed)
        self.dropout_allowed = True
        self.uniform = False  # see HeadCall
        self.sharded = False  # weights are whole only inside their module's forward
        self.fast_paths: list[str] = []
        self.batch: Batch | None = None  # the latest one, for fast paths

    @property
    def base(self) -> Any:
        """The transformers model, without peft's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def train(self, mode: bool = True) -> "Scorer":
        """Where dropout is not allowed, only the blocks that checkpoint themselves are told that they train."""
        super().train(mode and self.dropout_allowed)
        for module in self.modules():
            if module is self or getattr(module, "gradient_checkpointing", False):
                module.training = mode
        return self

    def checkpoint_activations(self) -> None:
        self.base.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, batch: Batch, raw: bool = False) -> Any:
        """The batch's `Scores`. With `raw`, the model's own output, still inside this module's hooks."""
        if raw:
            return self.run_model(batch)
        each = self._own_log_probs(batch) if self.transform is None else self._chunked_log_probs(batch, self.transform)
        sums = each.new_zeros(batch.target_counts.numel()).index_add(0, batch.target_slot, each)
        return Scores(sums.view(batch.target_counts.shape), each)

    def run_model(self, batch: Batch) -> Any:
        self.batch, self.dropout.token_keys = batch, batch.token_keys
        with ExitStack() as stack:
            stack.enter_context(self.autocast())
            if batch.segments is None:
                self._use_attention(self.padded_attention)
                return self.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, use_cache=False)
            self._use_attention(attention.IMPLEMENTATION)
            stack.enter_context(attention.attending(attention.TreeMask(batch.segments, self.attention, self.dropout)))
            # Given no mask, transformers reads the positions back from the device to look for packed sequences.
            mask = torch.ones_like(batch.input_ids, dtype=torch.bool)
            return self.model(
                input_ids=batch.input_ids, position_ids=batch.position_ids, attention_mask=mask, use_cache=False
            )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def plain_model(self) -> Iterator[Any]:
        """The model as transformers runs it, for `generate`."""
        self._use_attention(self.padded_attention)
        self.batch = self.dropout.token_keys = None
        was_training = self.training
        try:
            with self.eval().autocast():
                yield self.model
        finally:
            self.train(was_training)

    @contextmanager
    def head_replaced(self, compute: Callable[..., Tensor], finish: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Run `compute(own forward, hidden)` as the head, inside its hooks, and hand the model `finish` of that."""
        head = self.base.get_output_embeddings()
        own_forward, patched = head.forward, "forward" in vars(head)
        head.forward = lambda hidden: compute(own_forward, hidden)
        hook = head.register_forward_hook(lambda _module, _inputs, output: finish(output))
        try:
            yield
        finally:
            hook.remove()
            del head.forward
            if patched:
                head.forward = own_forward

    def _use_attention(self, implementation: str) -> None:
        if self.base.config._attn_implementation != implementation:
            self.base.set_attn_implementation(implementation)

    def _own_log_probs(self, batch: Batch) -> Tensor:
        return pick(self.run_model(batch).logits.flatten(0, 1)[batch.target_index], batch.target_tokens)

    def _chunked_log_probs(self, batch: Batch, transform: LogitTransform) -> Tensor:
        head = self.base.get_output_embeddings()
        call = HeadCall(batch.target_tokens, transform, self.uniform)
        caught: list[Tensor] = []

        def compute(own_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            rows = hidden.flatten(0, 1).index_select(0, batch.target_index)
            if type(head) is nn.Linear:
                return self.head_kernel(rows, head.weight, head.bias, call)
            return module_head(rows, own_forward, self.base.config.get_text_config(decoder=True).vocab_size, call)

        def finish(log_probs: Tensor) -> Tensor:
            caught.append(log_probs)
            return log_probs.new_zeros(1, 1, 1)  # nobody reads the model's own logits

        with self.head_replaced(compute, finish):
            self.run_model(batch)
        (log_probs,) = caught
        return log_probs
