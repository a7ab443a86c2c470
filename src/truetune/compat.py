"""Every patch of another library, with its reason, and every use of its private attributes.

Nothing heavy is imported with this module.
"""

import builtins
import copy
import importlib
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from bitsandbytes.optim import GlobalOptimManager
    from bitsandbytes.optim.optimizer import Optimizer8bit
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
    from jinja2 import Template
    from torch import Tensor, nn
    from torch._ops import OpOverload
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.core_model_loading import WeightTransform
    from transformers.modeling_layers import GradientCheckpointingLayer
    from transformers.utils import ModelOutput


@contextmanager
def unless_imported(package: str, module: ModuleType, *tests: str) -> Iterator[None]:
    """Hide a package from a library inside the block.

    `module` imports `package` when one of its `tests` finds it installed, only to look for its classes.

    If nothing has imported the package, no object can be of those classes, so the tests say no for a while.
    """
    if package in sys.modules:
        yield
        return
    own = {test: getattr(module, test) for test in tests if hasattr(module, test)}
    vars(module).update(dict.fromkeys(own, lambda: False))
    try:
        yield
    finally:
        vars(module).update(own)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Keep kernels from being downloaded inside the block.

    Where `kernels` is installed, importing bitsandbytes downloads a CPU kernel that training never uses.
    """
    before = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if before is not None:
            sys.modules["kernels"] = before


def compile_chat_template(text: str) -> "Template":
    """Return a chat template in transformers' own sandbox, with its filters. No public function gives that."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(text)


@contextmanager
def processor_without_video() -> Iterator[dict[str, bool]]:
    """Yield the arguments that load a processor without its video processor, which needs torchvision."""
    from transformers import ProcessorMixin

    absent = False  # None would have it loaded
    own = ProcessorMixin.check_argument_for_proper_class
    ProcessorMixin.check_argument_for_proper_class = lambda self, name, part: part is absent or own(self, name, part)
    try:
        yield {"video_processor": absent}
    finally:
        ProcessorMixin.check_argument_for_proper_class = own


def own_overrides(optimizer: "Optimizer8bit") -> "GlobalOptimManager":
    """bitsandbytes keeps overrides in one global manager, by position: it would carry them into the next run."""
    optimizer.mng = object.__new__(type(optimizer.mng))
    optimizer.mng.initialize()
    return optimizer.mng


@contextmanager
def integer_parameters_allowed() -> Iterator[None]:
    """FSDP2 in torch 2.11 makes each shard trainable before it copies the true flag, which integers cannot be."""
    from torch.nn import Parameter

    usual = Parameter.__new__.__defaults__
    Parameter.__new__.__defaults__ = (None, False)
    try:
        yield
    finally:
        Parameter.__new__.__defaults__ = usual


@contextmanager
def loading_one_tensor_at_a_time() -> Iterator[None]:
    """transformers' threads read ahead, up to the whole model."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[name]


@contextmanager
def no_allocator_warmup() -> Iterator[None]:
    """Given a device, as quantised weights must be, transformers first reserves room there for the whole model."""
    from transformers import modeling_utils

    usual = modeling_utils.caching_allocator_warmup
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = usual


def forget_initialised(parameter: "Tensor") -> None:
    """transformers passes a parameter's attributes to bitsandbytes' constructor, which in 0.48 refuses this one."""
    vars(parameter).pop("_is_hf_initialized", None)


def skip_shared_memory_collective(deepspeed: ModuleType) -> None:
    """Keep DeepSpeed from building its shared-memory collective.

    On a CPU, DeepSpeed would spend a minute compiling a collective that only inference uses.
    """
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def stdout_hidden() -> Iterator[None]:
    """DeepSpeed, and some builds of gloo, write to stdout, which is for results."""
    sys.stdout.flush()
    kept = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def stop_heartbeats(rendezvous: Any) -> None:
    """Leave a rendezvous of torch's elastic agents. Its public `shutdown` would close it for the other machines too."""
    rendezvous._stop_heartbeats()


def shorten_imports() -> None:
    """From now on, spare transformers' imports the work that language models do not need. It loses no ability."""
    if not any(isinstance(finder, _ShorterImports) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ShorterImports())


class _ShorterImports:
    """A finder for Python's import system, which runs each module of `_AROUND_IMPORT` inside its context."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _AROUND_IMPORT:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):  # each module has a loader of its own
            vars(spec.loader)["exec_module"] = _AROUND_IMPORT[name]()(spec.loader.exec_module)
        return spec


@contextmanager
def _scan_shortened() -> Iterator[None]:
    """transformers reads all its models' source files as it is imported, line by line, to find `__all__`."""
    yield
    import_utils = sys.modules["transformers.utils.import_utils"]
    own = getattr(import_utils, "fetch__all__", None)
    if own is not None:
        vars(import_utils)["fetch__all__"] = wraps(own)(lambda source: own(source[source.find("\n__all__") + 1 :]))


@contextmanager
def _first_scan_reused() -> Iterator[None]:
    """transformers scans its models' source files again when the first model is imported.

    The second scan misses the cache of the first, which named the folder where this one names its `__init__.py`.
    """
    from transformers.utils import import_utils

    own = import_utils.define_import_structure
    import_utils.define_import_structure = lambda file: own(Path(file).parent)
    try:
        yield
    finally:
        import_utils.define_import_structure = own


@contextmanager
def _imported_when_called(module: str, function: str) -> Iterator[None]:
    """Inside the block, `from module import function` gives a function that imports the module when it is called."""
    own_import = builtins.__import__

    def call(*arguments: object, **keywords: object) -> object:
        return getattr(importlib.import_module(module), function)(*arguments, **keywords)

    def deferring_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if (name, fromlist, level) == (module, (function,), 0):
            return SimpleNamespace(**{function: call})
        return own_import(name, globals, locals, fromlist, level)

    builtins.__import__ = deferring_import
    try:
        yield
    finally:
        builtins.__import__ = own_import


# Every model imports these modules of transformers.
_AROUND_IMPORT: dict[str, Callable[[], Any]] = {
    "transformers.utils.import_utils": _scan_shortened,
    "transformers.models": _first_scan_reused,
    # For the losses of object detection.
    "transformers.loss.loss_utils": partial(_imported_when_called, "scipy.optimize", "linear_sum_assignment"),
    # To save a model that torchao has quantised. Importing torchao also writes warnings.
    "transformers.quantizers.quantizer_torchao": partial(
        _imported_when_called, "torchao.prototype.safetensors.safetensors_support", "flatten_tensor_state_dict"
    ),
}


def in_torch(function: Any) -> Any:
    """transformers' own code for a function, without the wrappers that hand its calls to another package."""
    if hasattr(type(function), "forward"):  # the outermost one is a module, where `kernels` is installed
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)


# Libraries' private attributes. Each is used here alone, so that a new version breaks one line.


def own_parameters(module: "nn.Module") -> dict[str, Any]:
    """Return the module's own table of parameters. Writing to it skips the checks and hooks of `setattr`."""
    return module._parameters


def own_buffers(module: "nn.Module") -> dict[str, Any]:
    """Return the module's own table of buffers."""
    return module._buffers


def own_children(module: "nn.Module") -> dict[str, Any]:
    """Return the module's own table of children. Unlike `getattr`, it is not handed on by peft's wrappers."""
    return module._modules


def has_forward_hooks(module: "nn.Module") -> bool:
    """Return whether a hook runs before or after the module's forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: "nn.Module") -> bool:
    """Return whether a hook runs before or after the module's backward."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def assert_on_device(condition: "Tensor", message: str) -> None:
    """Fail if `condition` is false, without making the host wait for the device."""
    import torch

    torch._assert_async(condition, message)


def cpu_has_bf16() -> bool:
    """Return whether this CPU has instructions for bf16."""
    import torch

    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def mark_initialised(tensor: "Tensor") -> None:
    """Make transformers' initialisation skip this tensor."""
    vars(tensor)["_is_hf_initialized"] = True


def initialise_module(model: "PreTrainedModel", module: "nn.Module") -> None:
    """Run the initialisation that the model's family has for one of its modules."""
    model._init_weights(module)


def weights_kept_wide(model: "PreTrainedModel", dtype: "torch.dtype") -> tuple[str, ...]:
    """Return parts of the names of the weights that transformers keeps in fp32 when it loads in `dtype`."""
    return tuple(model._get_dtype_plan(dtype))


def weights_not_saved(model: "PreTrainedModel") -> Collection[str]:
    """Return the names of the weights that `save_pretrained` leaves out."""
    return model._keys_to_ignore_on_save or ()


def attention_of(config: "PretrainedConfig") -> str:
    """Return the name of the attention that a config selects."""
    return config._attn_implementation


def set_attention(config: "PretrainedConfig", name: str) -> None:
    """Select the attention of this config alone. The public setter also changes its sub-configs, such as a tower's."""
    config._attn_implementation_internal = name


def can_set_attention(model: "nn.Module") -> bool | None:
    """Tell whether a model's layers call transformers' attention interface. None: the module is no model."""
    tell = getattr(model, "_can_set_attn_implementation", None)
    return None if tell is None else bool(tell())


def has_expert_gate(module: "nn.Module") -> bool:
    """Return whether the module has the gating step of transformers' stacked experts."""
    return hasattr(module, "_apply_gate")


def expert_gate(experts: Any, projected: "Tensor") -> "Tensor":
    """Apply the gate of a module that follows transformers' interface for experts."""
    return experts._apply_gate(projected)


def expert_norm(experts: Any, outputs: "Tensor", expert_of_row: "Tensor") -> "Tensor":
    """Apply the norm that some experts have after their last projection."""
    return experts._apply_post_expert_norm(outputs, expert_of_row)


def forget_outside_kernels(config: "PretrainedConfig") -> list[str]:
    """Unset the attention and the experts that a config and its parts choose, unless torch alone computes them.

    Returns:
        The names that were unset.
    """
    forgotten = []
    for attribute in ("_attn_implementation_internal", "_experts_implementation_internal"):
        chosen = vars(config).get(attribute)
        if chosen not in (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm"):
            forgotten.append(str(chosen))
            vars(config)[attribute] = None
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if hasattr(part, "sub_configs"):
            forgotten += forget_outside_kernels(part)
    return list(dict.fromkeys(forgotten))


def kept_in_fp32(model: "PreTrainedModel") -> Collection[str]:
    """Return patterns for the weights that transformers loads in fp32, whatever type it is asked for."""
    return model._keep_in_fp32_modules_strict or ()


def with_weight_conversions(model: "PreTrainedModel", conversions: "list[WeightTransform] | None") -> "PreTrainedModel":
    """Return a shallow copy for which `revert_weight_conversion` undoes these. None stands for its kind's own."""
    changed = copy.copy(model)
    changed._weight_conversions = conversions
    return changed


@contextmanager
def hub_time_limit(seconds: float) -> Iterator[None]:
    """Left alone, the Hub's client waits for ever for a server that has gone silent.

    It makes a new session after a connection error, so the limit goes into its factory too, which may be the user's.
    """
    from huggingface_hub import get_session
    from huggingface_hub.utils import _http

    make_session = _http._GLOBAL_CLIENT_FACTORY
    own_limit = get_session().timeout

    def make_limited_session() -> Any:
        session = make_session()
        session.timeout = seconds
        return session

    _http._GLOBAL_CLIENT_FACTORY = make_limited_session
    get_session().timeout = seconds
    try:
        yield
    finally:
        _http._GLOBAL_CLIENT_FACTORY = make_session
        get_session().timeout = own_limit


def has_gradient_hooks(tensor: "Tensor") -> bool:
    """Return whether a hook waits for this tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def backward_accumulates() -> bool:
    """Tell whether the running backward pass adds to every `.grad`, as `torch.autograd.grad` does not."""
    import torch

    return torch.autograd._is_checkpoint_valid()


def ends_recomputation(error: Exception) -> bool:
    """Tell whether this is the signal by which activation checkpointing stops once it has all that it needs."""
    from torch.utils.checkpoint import _StopRecomputationError

    return isinstance(error, _StopRecomputationError)


def is_compiler_error(error: Exception) -> bool:
    """Return whether torch.compile raised the error."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def allow_recompilations(count: int) -> None:
    """Let `torch.compile` compile one function at least so many times."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)


def watch_compilations(on_start: Callable[[object], None], on_end: Callable[[object], None]) -> None:
    """Have `torch.compile` call these around each compilation, in the thread that compiles."""
    from torch._dynamo import callback_handler

    if on_start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(on_start)
        callback_handler.register_end_callback(on_end)


def compile_backward_with_forward() -> None:
    """Torch would compile a backward pass when it first runs, where an error has no caller that can fall back."""
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True


def set_allocator(options: str) -> None:
    """Configure the GPU's allocator for this process. Its variable is read only once, and children would inherit it."""
    import torch

    with suppress(AttributeError, RuntimeError):  # a build without it
        torch._C._accelerator_setAllocatorSettings(options)


def collectives_started(group: Any) -> int:
    """Count the collectives that this rank has started in a process group."""
    return int(group._get_sequence_number_for_group())


def frame_of(thread: int) -> FrameType | None:
    """Return the frame that another thread is running."""
    return sys._current_frames().get(thread)


def block_classes(model: "PreTrainedModel") -> set[str]:
    """Return the names of the classes that a model counts as its blocks."""
    return set(model._no_split_modules or ())


def norm_method(kind: type) -> Any:
    """Return the method in which Gemma's norm, and copies of it, normalise. None for a class that has none."""
    return getattr(kind, "_norm", None)


def dispatch_mode(
    run: "Callable[[OpOverload, Sequence[Any], dict[str, Any]], object]",
) -> AbstractContextManager[object]:
    """Return a context in which `run(operator, arguments, keywords)` takes each operator's place, below autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self,
            func: "OpOverload",
            types: object,
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            return run(func, args, kwargs or {})

    return Mode()


def writes_to_arguments(operator: "OpOverload") -> bool:
    """Return whether a torch operator changes one of its arguments in place."""
    return bool(operator._schema.is_mutable)


def fp32_norms(tensors: list["Tensor"]) -> Sequence["Tensor"]:
    """Return each tensor's norm, by a few kernels for them all. torch's public function has no fp32 sum for bf16."""
    import torch

    return torch._foreach_norm(tensors, 2, torch.float32)


def multiply_all(tensors: list["Tensor"], factor: float) -> None:
    """Multiply the tensors in place, in as few kernels as torch can."""
    import torch

    torch._foreach_mul_(tensors, factor)


def add_all(targets: list["Tensor"], values: list["Tensor"]) -> None:
    """Add each value to its target, in as few kernels as torch can."""
    import torch

    if targets:
        torch._foreach_add_(targets, values)


def zero3_gradient_norms(optimizer: "DeepSpeedZeroOptimizer_Stage3") -> list[float]:
    """Return the norm of each group's gradients. ZeRO 3 offers them only after its step."""
    return [float(norm) for norm in optimizer._get_norm_groups()]


def zero_fragment(parameter: Any) -> "tuple[int, torch.Tensor]":
    """Return the start and a view of this rank's fp32 part of a flattened weight.

    Under ZeRO 1 and 2, DeepSpeed's public calls only gather the whole tensor on every rank.
    """
    import torch

    fragment = parameter._hp_mapping
    if fragment is None:
        return 0, torch.empty(0)
    return fragment.lp_fragment_address.start, fragment.hp_fragment


def set_checkpoint_function(block: "GradientCheckpointingLayer", function: Callable[..., Any]) -> None:
    """Choose the function through which transformers checkpoints a block."""
    block._gradient_checkpointing_func = function


def checkpoint_function(block: "GradientCheckpointingLayer") -> Callable[..., Any]:
    """Return the function through which one of transformers' blocks checkpoints itself."""
    return block._gradient_checkpointing_func


def is_fused(optimizer: "torch.optim.Optimizer") -> bool:
    """Return whether the optimizer updates in a fused kernel."""
    return bool(optimizer.defaults.get("fused") or getattr(optimizer, "_fused", None))


def next_generation_state(model: "PreTrainedModel", output: "ModelOutput", state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `generate`'s next pass, given the last pass's output."""
    return model._update_model_kwargs_for_generation(output, state)


def efficient_attention_operator(*arguments: object, scale: float) -> Any:
    """Run torch's memory-efficient attention by its operator, which alone takes sequences of several lengths."""
    import torch

    return torch.ops.aten._efficient_attention_forward(*arguments, scale=scale)


def is_copy_operator(operator: "OpOverload") -> bool:
    """Tell whether this is the operator behind `Tensor.to`."""
    import torch

    return operator is torch.ops.aten._to_copy.default


def tensor_without_data(kind: type[Any], shape: Sequence[int], dtype: "torch.dtype") -> Any:
    """Make a CPU tensor of a subclass whose `__torch_dispatch__` supplies its values."""
    import torch

    return torch.Tensor._make_wrapper_subclass(kind, tuple(shape), dtype=dtype, device=torch.device("cpu"))


def writes_first_argument(operation: "OpOverload") -> bool:
    """Return whether an operation that `__torch_dispatch__` is given works in place."""
    alias = operation._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def map_leaves(kind: type, change: Callable[[Any], Any], nested: object) -> Any:
    """Apply `change` to each value of this kind in nested tuples, lists and dicts."""
    from torch.utils._pytree import tree_map_only

    return tree_map_only(kind, change, nested)


def model_from_config(
    kind: "type[PreTrainedModel]", config: "PretrainedConfig", dtype: "torch.dtype"
) -> "PreTrainedModel":
    """Build a model of this very class, where an auto class would choose by the config."""
    return kind._from_config(config, dtype=dtype)


@cache
def deferring_class(kind: "type[PreTrainedModel]") -> "type[PreTrainedModel]":
    """Return the class with a `from_pretrained` that reads no weights. Its models keep how it would as `deferred`."""

    def defer(
        model: "PreTrainedModel", state_dict: object, files: object, load_config: object, *_: object, **__: object
    ) -> object:
        model.deferred = load_config
        report, index = kind._load_pretrained_model(model, {}, None, load_config)
        for parameter in model.state_dict(keep_vars=True).values():
            parameter._is_hf_initialized = True
        # What is reported as missing gets tied, or else allocated and initialised.
        optional = model._keys_to_ignore_on_load_missing or ()
        report.missing_keys = {name for name in report.missing_keys if any(re.search(each, name) for each in optional)}
        for name in report.missing_keys:
            model.get_parameter_or_buffer(name)._is_hf_initialized = False
        report.missing_keys |= model.all_tied_weights_keys.keys()
        return report, index

    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_load_pretrained_model": staticmethod(defer)}
    return type(kind.__name__, (kind,), members)


def load_deferred(kind: "type[PreTrainedModel]", model: "PreTrainedModel", tensors: dict[str, "Tensor"]) -> Any:
    """Load some stored tensors into a model of `deferring_class(kind)`, and return transformers' report."""
    report, _ = kind._load_pretrained_model(model, tensors, None, model.deferred)
    return report


def float8_product(config: object) -> "Callable[[Tensor, Tensor], Tensor]":
    """Return torchao's FP8 `linear`. Its public call swaps the modules, and peft and the writers know them by type."""
    import torch
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    with torch.device("meta"):
        products = Float8Linear(1, 1, config=config).linear_mm_config

    def linear(x: "Tensor", weight: "Tensor") -> "Tensor":
        return matmul_with_hp_or_float8_args.apply(x, weight.t(), products, config)

    return linear


_noted_processes: ContextVar[list["subprocess.Popen[bytes]"] | None] = ContextVar("noted_processes", default=None)


@contextmanager
def noting_processes(processes: list["subprocess.Popen[bytes]"]) -> Iterator[None]:
    """Add to a list each process that the block, or a task that it makes, starts through `subprocess` or asyncio.

    Agents share the training process, and nothing else tells whose child a process is.
    """
    _patch_popen()
    token = _noted_processes.set(processes)
    try:
        yield
    finally:
        _noted_processes.reset(token)


@cache
def _patch_popen() -> None:
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_and_note(process: "subprocess.Popen[bytes]", *arguments: Any, **keywords: Any) -> None:
        start(process, *arguments, **keywords)
        processes = _noted_processes.get()
        if processes is not None:
            processes.append(process)

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]
