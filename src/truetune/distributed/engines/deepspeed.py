"""ZeRO stages 1 to 3, on DeepSpeed's own engine."""

import io
import json
import logging
import math
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel

from truetune.compat import skip_shared_memory_collective, stdout_hidden, zero3_gradient_norms, zero_fragment
from truetune.core.batch import Batch
from truetune.distributed.deepspeed_config import engine_config
from truetune.distributed.engines.blocks import WEIGHT, Blocks, flat_blocks
from truetune.distributed.engines.checkpoint import (
    StateReader,
    StoredState,
    UnreadableState,
    check_has_weight,
    check_same_kind,
    read_by_all,
    read_state,
    states_by_parameter,
)
from truetune.distributed.engines.engine import ZERO_FOLDER, Engine, LossOf, zero_loss
from truetune.distributed.engines.lending import lent_model, saved_names
from truetune.distributed.mesh import Mesh
from truetune.distributed.sharded_loading import empty_copy
from truetune.errors import InputError, check_version, first_line, require
from truetune.model.layers.blocks import block_lists
from truetune.model.scorer import Scorer
from truetune.model.weights.lazy import LazyTensor
from truetune.optim.optimizers import OptimizerConfig, build_optimizer

FORMAT_VERSION = 1
_LAYOUT = "zero.json"
_STEP = "step"


def start_deepspeed(mesh: Mesh) -> ModuleType:
    """Import DeepSpeed, and have it join the ranks' process group."""
    os.environ["DS_ACCELERATOR"] = mesh.device.type
    os.environ["LOCAL_RANK"] = str(mesh.device.index or 0)  # it picks the device by this
    with stdout_hidden():
        deepspeed = require("deepspeed", "deepspeed", "A DeepSpeed config")
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)  # it logs to stdout
        skip_shared_memory_collective(deepspeed)
        deepspeed.init_distributed(torch.distributed.get_backend(mesh.control if mesh.device.type == "cpu" else None))
    return deepspeed


@contextmanager
def _loading_data_only() -> Iterator[None]:
    """DeepSpeed's files are pickles, which it would run. Hold it to torch's allow-list and its own plain records."""
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before = {name: os.environ.get(name, "0") for name in forced}
    os.environ.update(forced)
    try:
        with torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address]):
            yield
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        content = named[1] if named else "something other than data"
        raise UnreadableState(f"DeepSpeed's files hold {content}. Nothing in them was run") from None
    finally:
        os.environ.update(before)


def read_zero_weights(folder: Path) -> dict[str, Tensor]:
    """Return the trained weights of a checkpoint in DeepSpeed's own format, in fp32 and by their names."""
    with stdout_hidden():
        require("deepspeed", "deepspeed", "A checkpoint in DeepSpeed's format")
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidate

        try:
            with _loading_data_only(), redirect_stderr(io.StringIO()):  # it draws bars
                found = consolidate(str(folder), ZERO_FOLDER, exclude_frozen_parameters=True, lazy_mode=True)
        except (OSError, ValueError, KeyError) as error:
            raise UnreadableState(first_line(error)) from None
    return {
        name.removeprefix("model."): LazyTensor(parts.shape, parts.dtype, parts.contiguous)  # the scorer's `model`
        for name, parts in found.items()
    }


class ZeroEngine(Engine):
    """An engine whose gradients and updates go through DeepSpeed."""

    lockstep = True
    holds_own_state = False
    world: Mesh

    def __init__(self, scorer: Scorer, config: OptimizerConfig, world: Mesh) -> None:
        super().__init__(scorer, config, world)
        self._library = start_deepspeed(world)
        self._whole: Any = empty_copy(scorer.model)
        width = scorer.base.config.get_text_config(decoder=True).hidden_size
        self._config = engine_config(str(world.config.deepspeed), config.precision, width)
        self.stage = self._config["zero_optimization"]["stage"]
        self._engine: Any = None
        self._overflowed = False
        self._reduced = False

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.scorer.model, self.config, self.world.device, shards={})

    def partition(self, whole: Callable[[str, Parameter], Tensor]) -> None:
        """Have stage 3 shard the model a block at a time. `whole` gives a parameter's value, on the device."""
        scorer = self.scorer
        waiting = {parameter: name for name, parameter in scorer.model.named_parameters()}
        blocks = [block for blocks in block_lists(scorer.model) for block in blocks]
        for module in [*blocks, scorer]:
            for parameter in module.parameters():
                if parameter in waiting:
                    parameter.data = whole(waiting.pop(parameter), parameter).to(scorer.dtype)
            with self._refusals_explained():
                self._library.zero.Init(module=module, config_dict_or_path=self._config)
        scorer.to(self.world.device)

    def start(self) -> None:
        """Hand the model over."""
        scorer = self.scorer
        for parameter in scorer.parameters():
            parameter.data = parameter.data.to(scorer.dtype)  # DeepSpeed keeps fp32 copies of the trained ones
        with self._refusals_explained():
            self._engine, *_ = self._library.initialize(model=scorer, optimizer=self.optimizer, config=self._config)

    @contextmanager
    def _refusals_explained(self) -> Iterator[None]:
        try:
            with stdout_hidden():
                yield
        except (ValueError, AssertionError, TypeError) as error:
            reason = " ".join(str(error).split())[:300] or first_line(error)
            raise InputError(f"DeepSpeed refuses {self.world.config.deepspeed}: {reason}") from None

    def exchange_gradients(self) -> bool:
        """DeepSpeed does it within the pass that it is told is the last. If none was, a dummy batch is."""
        if not self._reduced:
            self._train([self._dummy_batch()], lambda _, scores: zero_loss(scores), last=True)
        self._reduced = False
        return True

    def gradient_norm(self) -> Tensor:
        """DeepSpeed takes the norm inside its step. The loop needs it before, to decide on that step."""
        zero = self._engine.optimizer
        if self.stage == 3:
            norms = zero3_gradient_norms(zero)
        else:
            norms = [float(zero.scaled_global_norm())]
        self._overflowed = not all(0 <= norm < math.inf for norm in norms)  # -1 stands for infinity there
        return torch.tensor(math.inf if self._overflowed else math.hypot(*norms))

    def update(self, learning_rate: float, gradient_factor: float) -> None:
        self._set_learning_rate(learning_rate)
        self._engine.optimizer.override_loss_scale(1 / gradient_factor)  # which the step divides by
        self._engine.step()
        self._engine.optimizer.override_loss_scale(1.0)

    def discard_gradients(self) -> None:
        if self._overflowed and self.config.precision == "fp16":
            self._engine.step()  # it sees the overflow too, and only clears up

    def weight_blocks(self) -> Blocks:
        return self._blocks(WEIGHT)

    def state_blocks(self) -> Blocks:
        """DeepSpeed keeps stretches of flattened tensors. As blocks, they make the checkpoint of every other layout."""
        held = self._blocks(WEIGHT)
        for key, value in self._any_state().items():
            if key != _STEP:
                held |= self._blocks(key)
            elif self.world.is_main:
                for name in self._trained:
                    held |= flat_blocks(f"{name}/{_STEP}", (), 0, value.view(1))
        return held

    def load(self, folder: Path, read: StateReader = read_state) -> None:
        if (folder / ZERO_FOLDER).exists():
            self._load_own_format(folder)
            return
        stored = states_by_parameter(read(folder))
        with read_by_all(self.world):
            for name, parameter in self._trained.items():
                check_has_weight(stored[name], name, _shape(parameter))
                if len(stored[name]) > 1:
                    check_same_kind("state1" in stored[name], self.optimizer)
            self._fill(stored, WEIGHT)
        # A step that moves nothing has DeepSpeed make the optimizer's state, and hand the weights to the model.
        self.exchange_gradients()
        self.update(learning_rate=0.0, gradient_factor=1.0)
        with read_by_all(self.world):
            for key in self._any_state().keys() - {_STEP}:
                self._fill(stored, key)
            steps = max((float(each[_STEP].read()) for each in stored.values() if _STEP in each), default=0.0)
            for state in self.optimizer.state.values():
                if _STEP in state:
                    state[_STEP].fill_(steps)

    @contextmanager
    def whole_model(self, ranks: tuple[int, ...]) -> Iterator[PreTrainedModel | None]:
        held = self.weight_blocks()
        parameters = dict(self.scorer.model.named_parameters())
        frozen = [name for name in saved_names(self.scorer.model) if name not in self._trained]
        for number, name in enumerate(frozen):
            parameter = parameters[name]
            with self._library.zero.GatheredParameters([parameter], enabled=self.stage == 3):
                if number % self.world.size == self.world.rank:
                    value = parameter.detach().to("cpu", copy=True)
                    held |= flat_blocks(f"{name}/{WEIGHT}", _shape(parameter), 0, value.flatten())
        with lent_model(self._whole, held, self.world, ranks) as model:
            yield model

    @cached_property
    def _trained(self) -> dict[str, Parameter]:
        return {name: value for name, value in self.scorer.model.named_parameters() if value.requires_grad}

    def _any_state(self) -> dict[str, Tensor]:
        """Return the optimizer's state of one flattened group. All have the same keys and the same count of steps."""
        return next(filter(None, self.optimizer.state.values()), {})

    def _stretch(self, parameter: Parameter, key: str) -> tuple[int, Tensor]:
        """Return the start and the values of this rank's fp32 part of a flattened weight, or of its state."""
        if self.stage < 3:
            start, weights = zero_fragment(parameter)
            if key == WEIGHT or not weights.numel():
                return start, weights
            return start, self._state_beside(weights, key)
        utils = self._library.utils
        if key == WEIGHT:
            values = utils.safe_get_local_fp32_param(parameter)
        else:
            values = utils.safe_get_local_optimizer_state(parameter, key)
        if self._config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none":
            values = values.to("cpu", copy=True)  # the device has no room for them all, and swap buffers are reused
        return torch.distributed.get_rank(vars(parameter)["ds_process_group"]) * values.numel(), values

    def _state_beside(self, weights: Tensor, key: str) -> Tensor:
        """Return the state of a part of a flattened group. DeepSpeed's own link to it can be missing."""
        address = weights.untyped_storage().data_ptr()
        (group,) = (flat for flat in self.optimizer.state if flat.untyped_storage().data_ptr() == address)
        offset = weights.storage_offset() - group.storage_offset()
        return self.optimizer.state[group][key].narrow(0, offset, weights.numel())

    def _blocks(self, key: str) -> Blocks:
        held: Blocks = {}
        for name, parameter in self._trained.items():
            held |= flat_blocks(f"{name}/{key}", _shape(parameter), *self._stretch(parameter, key))
        return held

    def _fill(self, stored: dict[str, StoredState], key: str) -> None:
        utils = self._library.utils
        for name, parameter in self._trained.items():
            start, values = self._stretch(parameter, key)
            for block, view in flat_blocks(key, _shape(parameter), start, values).items():
                if len(stored[name]) == 1 and key != WEIGHT:  # another layout's weight that never had a gradient
                    view.zero_()
                else:
                    stored[name][key].copy_into(view, block.corner)
            if self.stage == 3 and key == WEIGHT:
                utils.safe_set_local_fp32_param(parameter, values)
            elif self.stage == 3:
                utils.safe_set_local_optimizer_state(parameter, values, key)

    def _load_own_format(self, folder: Path) -> None:
        """Earlier releases had DeepSpeed write its pickles."""
        saved = json.loads((folder / _LAYOUT).read_bytes())
        check_version(str(folder), saved.pop("format_version", None), FORMAT_VERSION)
        if saved != {"stage": self.stage, "processes": self.world.size}:
            raise InputError(
                f"{folder} was saved by ZeRO stage {saved['stage']} on {saved['processes']} processes, "
                "and DeepSpeed resumes it only in the same way."
            )
        with _loading_data_only():
            loaded, _ = self._engine.load_checkpoint(str(folder), ZERO_FOLDER, load_module_strict=False)
        if loaded is None:
            raise RuntimeError("DeepSpeed's files are missing")

    def _train(self, batches: Sequence[Batch], loss_of: LossOf, last: bool) -> None:
        for number, batch in enumerate(batches, 1):
            self._reduced = last and number == len(batches)
            self._engine.set_gradient_accumulation_boundary(self._reduced)
            self._engine.backward(loss_of(batch, self._engine(batch)) * self.world.size)  # it averages over ranks
            if not self._reduced:
                self._engine.step()  # short of the boundary, this only counts


def _shape(parameter: Parameter) -> tuple[int, ...]:
    """Stage 3 leaves an empty tensor in a parameter's place."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
