"""Loading a model without holding it.

The ordinary loader runs, so every layout starts from the same values. As each matrix of a block arrives, this
rank's part is set aside, and a placeholder of the same shape, which takes no memory, is left in the model.
To merge an adapter or to start DoRA, the ranks put their parts together again, for one layer at a time.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules import module as module_hooks
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from truetune.compat import loading_one_tensor_at_a_time, no_allocator_warmup
from truetune.config import RunConfig
from truetune.distributed.shards import ShardSpec
from truetune.distributed.world import World
from truetune.errors import RunError
from truetune.model.layers.blocks import in_block
from truetune.model.layers.init_weights import InitialValues
from truetune.model.loading import load_model
from truetune.model.precision import storage_dtype
from truetune.model.spec import ModelSpec
from truetune.model.weights.set_aside import gathering_with

# This rank's part of a tensor, by its name and whole shape; None if it has none.
ShardSpecOf = Callable[[str, torch.Size], ShardSpec | None]
Model = TypeVar("Model", bound=nn.Module)


class _SetAside(NamedTuple):
    placeholder: Tensor
    spec: ShardSpec | None
    part: Tensor | None


class ShardedLoader:
    """Reads a model's weights one at a time, and keeps this rank's part of each."""

    def __init__(self, model_spec: ModelSpec, config: RunConfig, world: World, home: torch.device) -> None:
        """`home` is where the parts wait: the device, unless they are to be offloaded."""
        self._model_spec = model_spec
        self._config = config
        self._world = world
        self._device = world.device
        self._home = home
        self._parts: dict[int, _SetAside] = {}  # by the placeholder's address
        self._initial_values: InitialValues | None = None

    def load(self, spec_of: ShardSpecOf, vocab_size: int, marker_token_ids: Sequence[int]) -> PreTrainedModel:
        """Return the whole model's modules. `part` gives this rank's share of their weights."""
        model_spec = self._model_spec
        config = self._config
        if model_spec.from_scratch:
            seed = config.training.seed
            self._initial_values = InitialValues(model_spec.config, seed, model_spec.trust_remote_code)
            return _uninitialised(model_spec, seed)
        with self._setting_aside(spec_of), gathering_with(self._gathered):
            return load_model(model_spec, config, self._device, vocab_size, marker_token_ids)

    def is_placeholder(self, parameter: nn.Parameter) -> bool:
        return parameter.data_ptr() in self._parts

    def part(self, name: str, parameter: nn.Parameter, spec: ShardSpec, device: torch.device) -> Tensor:
        if self._initial_values is not None:
            return spec.take(self._initial_values(name), device).to(storage_dtype(self._config))
        kept = self._parts.pop(parameter.data_ptr(), None)
        if kept is not None and kept.part is not None:
            return kept.part.to(device)
        if parameter.numel() and parameter.flatten()[0].isnan():
            raise RunError(f"{name} is not a number after loading. If the model's files are sound, train it unsharded.")
        return spec.take(parameter.data, device)

    @contextmanager
    def _gathered(self, module: nn.Module) -> Iterator[None]:
        """Put a module's own matrices together from all ranks' parts, and divide them again after the block."""
        specs = {}
        for parameter in filter(self.is_placeholder, module.parameters(recurse=False)):
            kept = self._parts.pop(parameter.data_ptr())
            specs[parameter] = kept.spec
            parameter.data = self._whole(kept)
        yield
        for parameter in module.parameters(recurse=False):
            if parameter in specs:  # one that took another's place was set aside as it came
                self._keep_shard(parameter, specs[parameter])

    def _whole(self, kept: _SetAside) -> Tensor:
        """The largest of the ranks' values is exact for codes too, and however many of them hold the same part."""
        blank = kept.placeholder
        if blank.is_floating_point():
            lowest = -math.inf
        else:
            lowest = torch.iinfo(blank.dtype).min
        whole = blank.new_full(blank.shape, lowest)
        if kept.spec is not None and kept.part is not None:
            for outer, inner in kept.spec.blocks():
                whole[outer] = kept.part[inner]
        if self._world.size > 1:
            distributed.all_reduce(whole, distributed.ReduceOp.MAX)
        return whole

    @contextmanager
    def _setting_aside(self, spec_of: ShardSpecOf) -> Iterator[None]:
        parents: dict[nn.Module, tuple[nn.Module, str]] = {}
        # These stay whole: adapters, and what peft copies.
        copied = [
            *self._config.adapter.modules_to_save,
            *(self._model_spec.adapter_config.get("modules_to_save") or ()),
        ]
        whole = [".default", *(f".{name}." for name in copied)]

        def note_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
            parents.setdefault(child, (parent, name))

        def set_aside(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            while module in parents:
                module, outer = parents[module]
                name = f"{outer}.{name}"
            wanted = parameter.ndim > 1 and in_block(name) and not any(part in f".{name}" for part in whole)
            if wanted and not parameter.is_meta and parameter.data_ptr() not in self._parts:
                self._keep_shard(parameter, spec_of(name, parameter.shape))

        with (
            loading_one_tensor_at_a_time(),
            no_allocator_warmup(),
            module_hooks.register_module_module_registration_hook(note_parent),
            module_hooks.register_module_parameter_registration_hook(set_aside),
        ):
            yield

    def _keep_shard(self, parameter: nn.Parameter, spec: ShardSpec | None) -> None:
        part = None if spec is None else spec.take(parameter.data, self._home)
        value = math.nan if parameter.is_floating_point() else 0
        placeholder = torch.full((), value, dtype=parameter.dtype, device=self._device).expand(parameter.shape)
        self._parts[placeholder.data_ptr()] = _SetAside(placeholder, spec, part)
        parameter.data = placeholder
        if hasattr(parameter, "CB"):  # bitsandbytes' second name for an 8-bit weight's codes
            parameter.CB = None


class BlockLoader:
    """For ZeRO 3, which shards whole matrices itself. Until it asks for them, the ranks hold the blocks in turn."""

    def __init__(self, model_spec: ModelSpec, config: RunConfig, world: World) -> None:
        self._world = world
        self._loader = ShardedLoader(model_spec, config, world, world.device)

    def load(self, vocab_size: int, marker_token_ids: Sequence[int]) -> PreTrainedModel:
        """Return the whole model's modules. `whole` gives their weights."""
        return self._loader.load(self._spec, vocab_size, marker_token_ids)

    def whole(self, name: str, parameter: nn.Parameter) -> Tensor:
        """Return a parameter's value on the device. Every rank calls this, once for each."""
        device = self._world.device
        spec = ShardSpec.whole(parameter.shape)
        if not self._loader.is_placeholder(parameter):
            return self._loader.part(name, parameter, spec, device)
        if self._holder(name) == self._world.rank:
            value = self._loader.part(name, parameter, spec, device).contiguous()
        else:
            value = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        distributed.broadcast(value, self._holder(name))
        return value

    def _holder(self, name: str) -> int:
        block = in_block(name)
        assert block is not None
        return block.number % self._world.size

    def _spec(self, name: str, shape: torch.Size) -> ShardSpec | None:
        if self._holder(name) == self._world.rank:
            return ShardSpec.whole(shape)
        return None


def empty_copy(model: Model) -> Model:
    """Return the same modules, with their parameters on the meta device."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        blank = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        memo[id(parameter)] = nn.Parameter(blank, parameter.requires_grad)
        state = getattr(parameter, "quant_state", None)
        if state is not None:
            memo[id(state)] = None
    return copy.deepcopy(model, memo)


def _uninitialised(spec: ModelSpec, seed: int) -> PreTrainedModel:
    """Its buffers are real. Its weights are allocated and never touched, so the system gives them no memory."""
    with no_init_weights(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            spec.config, dtype=torch.float32, trust_remote_code=spec.trust_remote_code
        )
    model.tie_weights()
    return model
