"""One root module around any causal LM: a batch in, the log-probabilities of its targets out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from truetune.compat import attention_of, own_children, set_attention
from truetune.core.batch import Batch, Packing
from truetune.model.capabilities import output_layer, own_attention, text_modules, uses_attention_interface
from truetune.model.execution import ExecutionPlan
from truetune.model.head_kinds import head_of
from truetune.model.layers import attention
from truetune.model.layers.blocks import checkpointed_blocks
from truetune.model.layers.dropout import KeyedDropout
from truetune.model.layers.heads import (
    HeadCall,
    LogitTransform,
    OutputLayer,
    distribution_head,
    module_head,
    pick,
    score_head,
    vocabulary_head,
)
from truetune.model.layers.recurrence import TreeRecurrence
from truetune.model.wrappers import without_peft
from truetune.notices import notice

if TYPE_CHECKING:
    from peft import PeftModel

ForwardHook = Callable[[nn.Module, object, Tensor], Tensor]


class Scores(NamedTuple):
    """What the scorer gives for a batch."""

    log_probs: Tensor  # [targets]; or what the request's own head gives for each
    balance: Tensor | None = None  # [examples]: the experts' balance loss, times its coefficient


class Scorer(nn.Module):
    """Runs batches by its `plan`. Between passes, `model` is an ordinary model."""

    def __init__(
        self,
        model: "PreTrainedModel | PeftModel",
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        plan: ExecutionPlan | None = None,
    ) -> None:
        """Until it adopts a plan, it runs by `plan`: by default, the model's own forward on padded rows."""
        super().__init__()
        self.model = model
        self.device = device
        self.dtype = dtype
        self.head = head_of(self.base.config)
        self._plan = plan or ExecutionPlan(
            Packing(packed=False, reads_target=not self.head.predicts_tokens), own_attention(self.base)
        )
        self._frozen = False
        self._around_model: Callable[[], AbstractContextManager[object]] = nullcontext
        self.dropout = KeyedDropout(self.base, seed)
        self.sharded = False  # weights are whole only inside their module's forward
        self.batch: Batch | None = None  # inside `running` only
        self._recurrence = TreeRecurrence(self.base)
        self._configs = switchable_configs(self.base)
        self.drops = True  # whether dropout is on
        self._watches_randomness = True
        self._hooks: list[tuple[nn.Module, ForwardHook]] = []
        self._last_modes: tuple[bool, ...] | None = None

    @property
    def base(self) -> PreTrainedModel:
        """The transformers model, without peft's wrapper."""
        return without_peft(self.model)

    @property
    def plan(self) -> ExecutionPlan:
        return self._plan

    @property
    def packing(self) -> Packing:
        return self.plan.packing

    def adopt(self, plan: ExecutionPlan) -> None:
        """Take the plan by which every pass runs from now on. It cannot be changed afterwards."""
        self._check_not_frozen()
        self._plan = plan
        self._frozen = True

    @contextmanager
    def trying(self, plan: ExecutionPlan) -> Iterator[None]:
        """Run by `plan` inside the block. Once a plan is adopted, it must be that one."""
        if plan is not self._plan:
            self._check_not_frozen()
        outer = self._plan
        self._plan = plan
        try:
            yield
        finally:
            self._plan = outer

    @contextmanager
    def around_model(self, context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        """Enter `context()` wherever the model runs inside the block, also where a backward pass recomputes it."""
        outer = self._around_model
        self._around_model = context
        try:
            yield
        finally:
            self._around_model = outer

    def add_hook(self, module: nn.Module, hook: ForwardHook) -> None:
        """Give a module a forward hook during the scorer's passes alone, so that it never stays on the model."""
        self._hooks.append((module, hook))

    def _check_not_frozen(self) -> None:
        if self._frozen:
            raise RuntimeError("The scorer has adopted its execution plan, which cannot be changed.")

    def train(self, mode: bool = True, dropout: bool = True) -> "Scorer":
        """Set the model's mode.

        Without `dropout`, only the blocks that checkpoint themselves are told that they train.
        """
        self.drops = mode and dropout
        if self._last_modes == (mode, self.drops, self.base.training):  # a walk of the modules takes milliseconds
            return self
        self._last_modes = mode, self.drops, self.drops
        super().train(self.drops)
        self.training = mode
        if mode and not dropout:
            for block in checkpointed_blocks(self.base):
                block.training = True
        return self

    def forward(self, batch: Batch, raw: bool = False, routing: bool = False) -> Scores | ModelOutput:
        """Return the batch's `Scores`. With `raw`, the model's own output, still inside this module's hooks."""
        if raw:
            return self.run_model(batch, routing)
        balance = self.plan.balance if torch.is_grad_enabled() else None
        with self._randomness_watched():
            if self.plan.transform is None and batch.request.head is None and self.head.predicts_tokens:
                output = self.run_model(batch, balance is not None)
                log_probs = pick(output.logits.flatten(0, 1)[batch.target_index], batch.target_tokens)
            else:
                log_probs, output = self._through_head(batch, balance is not None)
        if balance is None:
            return Scores(log_probs)
        with self.autocast():
            return Scores(log_probs, balance(output.router_logits, batch))

    def run_model(self, batch: Batch, routing: bool = False) -> ModelOutput:
        """Run the model's own forward. With `routing`, the output holds the experts' router logits."""
        options = {"use_cache": False, "return_dict": True}
        if routing:
            options["output_router_logits"] = True
        # Padding is on the right, where a causal model cannot see it, and some models mistake a mask for left padding.
        # Given no mask at all, transformers reads the positions back from the device to look for packed sequences.
        mask = torch.ones_like(batch.input_ids)
        vision = self.plan.vision if batch.images else None
        image_inputs: AbstractContextManager[dict[str, Any]] = vision.inputs(batch) if vision else nullcontext({})
        with self.running(batch), self.autocast(), self._hooked(), image_inputs as images:
            inputs = {"input_ids": batch.input_ids} | options | images
            if batch.segments is None:
                return self.model(attention_mask=mask, **inputs)
            if vision:
                kernel = vision.attention(self.plan.attention, batch)
            else:
                kernel = self.plan.attention
            with attention.attending(attention.TreeMask(batch.segments, kernel, self.dropout)):
                return self.model(attention_mask=mask.bool(), **{"position_ids": batch.position_ids} | inputs)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def running(self, batch: Batch | None) -> Iterator[None]:
        """Set up the model for one batch. What is recomputed in the backward pass enters this again."""
        packed = batch is not None and batch.segments is not None
        keys = None if batch is None else batch.token_keys
        step = 0 if batch is None else batch.request.step
        outer = self.batch
        own = [attention_of(config) for config in self._configs]
        self.batch = batch
        for config in self._configs:
            set_attention(config, attention.IMPLEMENTATION if packed else self.plan.padded_attention)
        try:
            with (
                self.dropout.keyed(keys, step, self.plan.dropout_kernel),
                self._recurrence.over(batch, self.plan.delta_rule_kernel),
                self._around_model(),
            ):
                yield
        finally:
            self.batch = outer
            for config, implementation in zip(self._configs, own, strict=True):
                set_attention(config, implementation)

    @contextmanager
    def plain_model(self) -> Iterator["PreTrainedModel | PeftModel"]:
        """Give the model as transformers runs it, in the run's precision and with no dropout."""
        mode = self.training, self.drops
        try:
            with self.running(None), self.eval().autocast():
                yield self.model
        finally:
            self.train(*mode)

    @contextmanager
    def head_replaced(self, compute: Callable[..., Tensor], finish: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Run `compute(own forward, hidden)` as the head, inside its hooks, and hand the model `finish` of that."""
        head = output_layer(self.base)
        own_forward = head.forward
        patched = "forward" in vars(head)
        head.forward = lambda hidden: compute(own_forward, hidden)
        hook = head.register_forward_hook(lambda _module, _inputs, output: finish(output))
        try:
            yield
        finally:
            hook.remove()
            del head.forward
            if patched:
                head.forward = own_forward

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as handles:
            for module, hook in self._hooks:
                handles.enter_context(module.register_forward_hook(hook))
            yield

    @contextmanager
    def _randomness_watched(self) -> Iterator[None]:
        """Keyed dropout draws nothing from torch's generator. See, once, whether the model does."""
        if not (self._frozen and self.training and self.drops and self._watches_randomness):
            yield
            return
        self._watches_randomness = False
        before = generator_state(self.device)
        yield
        if not torch.equal(before, generator_state(self.device)):
            notice(
                "own_randomness",
                "This model draws random numbers of its own while it trains (attention dropout in padded batches, "
                "say). They follow the seed, but change with micro_batch_tokens and the number of devices.",
                settings=["micro_batch_tokens"],
            )

    def _through_head(self, batch: Batch, routing: bool) -> tuple[Tensor, ModelOutput]:
        caught: list[Tensor] = []

        def compute(own_forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            rows = hidden.flatten(0, 1).index_select(0, batch.target_index)
            head = batch.request.head or (vocabulary_head if self.head.predicts_tokens else score_head)
            return head(rows, self._output_layer(own_forward, batch), batch)

        def finish(values: Tensor) -> Tensor:
            caught.append(values)
            if self.head.predicts_tokens:  # nobody reads the model's own logits
                return values.new_zeros(1, 1, 1)
            return values.new_zeros(*batch.input_ids.shape, 1)  # a classifier picks one position of them

        with self.head_replaced(compute, finish):
            output = self.run_model(batch, routing)
        (values,) = caught
        return values, output

    def _output_layer(self, own_forward: Callable[[Tensor], Tensor], batch: Batch) -> OutputLayer:
        plan = self.plan
        head = output_layer(self.base)
        vocabulary = self.base.config.get_text_config(decoder=True).vocab_size
        if not self.sharded and "modules_to_save" in own_children(head):  # the copy that peft trains
            head = head.modules_to_save["default"]

        def logits(hidden: Tensor) -> Tensor:
            with self.running(batch):
                return own_forward(hidden)

        def log_probs(hidden: Tensor, call: HeadCall) -> Tensor:
            if plan.adapted_head is not None:
                return plan.adapted_head(hidden, call)
            if type(head) is nn.Linear:
                return plan.head_kernel(hidden, head.weight, head.bias, call)
            return module_head(hidden, logits, vocabulary, call)

        transform = plan.transform or LogitTransform()
        call = HeadCall(batch.target_tokens, transform, batch.request.equal_weights)
        distribution_loss = partial(
            plan.adapted_distribution or partial(distribution_head, head, logits, vocabulary), call=call
        )
        return OutputLayer(head, logits, transform, vocabulary, log_probs, distribution_loss, self.sharded)


def switchable_configs(model: PreTrainedModel) -> list[PretrainedConfig]:
    """Return the configs that the text layers read their attention from, where it can change after loading."""
    if not uses_attention_interface(model):
        return []
    configs = [model.config, *(vars(module).get("config") for module in text_modules(model).values())]
    return list({id(config): config for config in configs if isinstance(config, PretrainedConfig)}.values())


def generator_state(device: torch.device) -> Tensor:
    """Return the state of torch's random numbers on the device."""
    if device.type == "cuda":
        return torch.cuda.get_rng_state(device)
    return torch.get_rng_state()
