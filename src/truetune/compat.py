"""Every patch of another library, with its reason. Nothing heavy is imported here."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def unless_imported(package: str, module: ModuleType, *tests: str) -> Iterator[None]:
    """`module` imports `package` when one of its `tests` finds it installed, only to look for its classes.

    If nothing has imported the package, no object can be of those classes, so the tests say no for a while.
    """
    own = {} if package in sys.modules else {test: getattr(module, test) for test in tests if hasattr(module, test)}
    vars(module).update(dict.fromkeys(own, lambda: False))
    try:
        yield
    finally:
        vars(module).update(own)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Where `kernels` is installed, importing bitsandbytes downloads a CPU kernel that training never uses."""
    before = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if before is not None:
            sys.modules["kernels"] = before


@contextmanager
def processor_without_video() -> Iterator[dict[str, Any]]:
    """A processor insists on its video processor, which needs torchvision. Yields the arguments that leave it out."""
    from transformers import ProcessorMixin

    absent, own = False, ProcessorMixin.check_argument_for_proper_class  # None would have it loaded
    ProcessorMixin.check_argument_for_proper_class = lambda self, name, part: part is absent or own(self, name, part)
    try:
        yield {"video_processor": absent}
    finally:
        ProcessorMixin.check_argument_for_proper_class = own


def own_overrides(optimizer: Any) -> Any:
    """bitsandbytes keeps overrides in one global manager, by position: it would carry them into the next run."""
    optimizer.mng = object.__new__(type(optimizer.mng))
    optimizer.mng.initialize()
    return optimizer.mng


@contextmanager
def integer_parameters_allowed() -> Iterator[None]:
    """FSDP2 in torch 2.11 makes each shard trainable before it copies the true flag, which integers cannot be."""
    from torch.nn import Parameter

    usual, Parameter.__new__.__defaults__ = Parameter.__new__.__defaults__, (None, False)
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

    usual, modeling_utils.caching_allocator_warmup = modeling_utils.caching_allocator_warmup, lambda *_, **__: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = usual


def forget_initialised(parameter: Any) -> None:
    """transformers passes a parameter's attributes to bitsandbytes' constructor, which in 0.48 refuses this one."""
    vars(parameter).pop("_is_hf_initialized", None)


def skip_shared_memory_collective(deepspeed: Any) -> None:
    """On a CPU, DeepSpeed would spend a minute compiling a collective that only inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def stdout_hidden() -> Iterator[None]:
    """DeepSpeed, and some builds of gloo, write to stdout, which is for results."""
    sys.stdout.flush()
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def in_torch(function: Any) -> Any:
    """transformers' own code for a function, without the wrappers that hand its calls to another package."""
    if hasattr(type(function), "forward"):  # the outermost one is a module, where `kernels` is installed
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function.forward)
    return inspect.unwrap(function)
