"""One root module around any causal LM: a batch in, the log-probabilities of its targets out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from truetune import console
from truetune.batch import Batch, Packing
from truetune.model import attention
from truetune.model.balance import Balance
from truetune.model.capabilities import own_attention, text_modules, uses_attention_interface
from truetune.model.dropout import KeyedDropout
from truetune.model.heads import HeadCall, HeadKernel, LogitTransform, linear_head, module_head, pick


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
        self.packing = Packing(packed=False)
        self.transform: LogitTransform | None = None  # None: read the model's own logits
        self.attention: attention.Kernel = attention.plain_attention
        self.head_kernel: HeadKernel = linear_head
        self.adapted_head: Callable[[Tensor, HeadCall], Tensor] | None = None  # for a head that is more than a matrix
        self.balance: Balance | None = None
        self.padded_attention = own_attention(self.base)
        self.dropout = KeyedDropout(self.base, seed)
        self.dropout_allowed = True
        self.uniform = False  # see HeadCall
        self.sharded = False  # weights are whole only inside their module's forward
        self.fast_paths: list[str] = []
        self.batch: Batch | None = None  # the latest one, for fast paths
        self._configs = _switchable_configs(self.base)
        self._watches_randomness = True

    @property
    def base(self) -> Any:
        """The transformers model, without peft's wrapper."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    def train(self, mode: bool = True) -> "Scorer":
        """Where dropout is not allowed, only the blocks that checkpoint themselves are told that they train."""
        super().train(mode and self.dropout_allowed)
        self.training = mode
        if mode and not self.dropout_allowed:
            for module in _checkpointed(self.base):
                module.training = True
        return self

    def checkpoint_activations(self) -> None:
        if not self.base.supports_gradient_checkpointing:
            console.notice("Activation checkpointing is off: this model's code does not support it.")
            return
        self.base.gradient_checkpointing_enable({"use_reentrant": False})
        self.base.disable_input_require_grads()  # only the reentrant kind needs that
        for module in [] if self.dropout_allowed else _checkpointed(self.base):
            module._gradient_checkpointing_func = partial(_without_dropout, module, module._gradient_checkpointing_func)

    def forward(self, batch: Batch, raw: bool = False, routing: bool = False) -> Any:
        """The batch's `Scores`. With `raw`, the model's own output, still inside this module's hooks."""
        if raw:
            return self.run_model(batch, routing)
        balance = self.balance if torch.is_grad_enabled() else None
        with self._randomness_watched():
            if self.transform is None:
                output = self.run_model(batch, balance is not None)
                each = pick(output.logits.flatten(0, 1)[batch.target_index], batch.target_tokens)
            else:
                each, output = self._chunked_log_probs(batch, self.transform, balance is not None)
        sums = each.new_zeros(batch.target_counts.numel()).index_add(0, batch.target_slot, each)
        with self.autocast():
            unevenness = None if balance is None else balance(output.router_logits, batch)
        return Scores(sums.view(batch.target_counts.shape), each, unevenness)

    def run_model(self, batch: Batch, routing: bool = False) -> Any:
        """With `routing`, the output holds the experts' router logits."""
        options = {"use_cache": False, "return_dict": True} | ({"output_router_logits": True} if routing else {})
        self.batch, self.dropout.token_keys = batch, batch.token_keys
        # Padding is on the right, where a causal model cannot see it, and some models mistake a mask for left padding.
        # Given no mask at all, transformers reads the positions back from the device to look for packed sequences.
        mask = torch.ones_like(batch.input_ids)
        with self.autocast():
            if batch.segments is None:
                self._use_attention(self.padded_attention)
                return self.model(input_ids=batch.input_ids, attention_mask=mask, **options)
            self._use_attention(attention.IMPLEMENTATION)
            with attention.attending(attention.TreeMask(batch.segments, self.attention, self.dropout)):
                return self.model(
                    input_ids=batch.input_ids, position_ids=batch.position_ids, attention_mask=mask.bool(), **options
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
        for config in self._configs:
            if config._attn_implementation != implementation:
                config._attn_implementation_internal = implementation

    @contextmanager
    def _randomness_watched(self) -> Iterator[None]:
        """Keyed dropout draws nothing from torch's generator. See, once, whether the model does."""
        if not (self.training and self.dropout_allowed and self._watches_randomness):
            yield
            return
        self._watches_randomness = False
        before = _generator_state(self.device)
        yield
        if not torch.equal(before, _generator_state(self.device)):
            console.notice(
                "This model draws random numbers of its own while it trains (attention dropout in padded batches, "
                "say). They follow the seed, but change with micro_batch_tokens and the number of devices."
            )

    def _chunked_log_probs(self, batch: Batch, transform: LogitTransform, routing: bool) -> tuple[Tensor, Any]:
        head = self.base.get_output_embeddings()
        if not self.sharded and "modules_to_save" in head._modules:  # the copy that peft trains
            head = head.modules_to_save["default"]
        call = HeadCall(batch.target_tokens, transform, self.uniform)
        caught: list[Tensor] = []

        def compute(own_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            rows = hidden.flatten(0, 1).index_select(0, batch.target_index)
            if self.adapted_head is not None:
                return self.adapted_head(rows, call)
            if type(head) is nn.Linear:
                return self.head_kernel(rows, head.weight, head.bias, call)
            return module_head(rows, own_forward, self.base.config.get_text_config(decoder=True).vocab_size, call)

        def finish(log_probs: Tensor) -> Tensor:
            caught.append(log_probs)
            return log_probs.new_zeros(1, 1, 1)  # nobody reads the model's own logits

        with self.head_replaced(compute, finish):
            output = self.run_model(batch, routing)
        (log_probs,) = caught
        return log_probs, output


def _switchable_configs(model: Any) -> list[PretrainedConfig]:
    """The configs that the text layers read their attention from, where it can change after loading."""
    if not uses_attention_interface(model):
        return []
    configs = [model.config, *(vars(module).get("config") for module in text_modules(model).values())]
    return list({id(config): config for config in configs if isinstance(config, PretrainedConfig)}.values())


def _checkpointed(model: nn.Module) -> list[Any]:
    """The innermost modules that checkpoint: the blocks, or in older code the stack around them."""
    flagged = {name: part for name, part in model.named_modules() if vars(part).get("gradient_checkpointing")}
    return [
        part for name, part in flagged.items() if not any(other.startswith(f"{name}.") for other in flagged) and name
    ]


def _without_dropout(block: nn.Module, checkpoint: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A block checkpoints only while it trains, and some also apply dropout by that flag."""

    def evaluated(*inputs: Any, **named: Any) -> Any:
        training, block.training = block.training, False
        try:
            return function(*inputs, **named)
        finally:
            block.training = training

    return checkpoint(evaluated, *args, **kwargs)


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
