"""Gives this process the simulated device, and a `torch.cuda` that answers for it. This cannot be undone."""

import functools
import itertools
import os
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.simulator import build, collectives, graphs, kernels
from tests.simulator.cards import CONTEXT_BYTES, H100

_native = torch.ops.simulator
_machine = SimpleNamespace(card=H100, count=1, computes=True, fraction=1.0, sync_debug_mode=0)


def install():
    """`build.library()` must have been loaded before torch was."""
    kernels.install()
    collectives.install()
    _replace_torch_cuda()
    _replace_tensor_methods()
    torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Inductor needs a real card
    _profile_the_host()
    _trace_without_streams()
    os.environ["TRUETUNE_NO_SCREENING"] = "1"  # its child pays for all the imports again
    use(H100)


def use(card, count=1, computes=True):
    """Put `count` such cards in the machine. Unless it `computes`, operators on large tensors leave zeros."""
    _machine.card = card
    _machine.count = count
    _machine.computes = computes
    _native.set_capacity(card.bytes - CONTEXT_BYTES)
    _native.set_computes(computes)


def screen_kernels(then="pass"):
    """Turn screening on. Its child gets the same card, and then runs the statement `then`."""
    from truetune.kernels.screening import child

    del os.environ["TRUETUNE_NO_SCREENING"]
    get_card = (
        f"import ctypes; ctypes.CDLL({str(build.library())!r}); "
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
        "from tests.simulator import device; from tests.simulator.cards import Card; device.install(); "
        f"device.use({_machine.card!r}, computes={_machine.computes}); device.stop_the_clock(); {then}; "
    )
    child._SERVE = child._SERVE.replace("from truetune.kernels", f"{get_card}from truetune.kernels")


def stop_the_clock():
    """Nothing here has a speed, so every pass that screening times takes a second."""
    from truetune.kernels.screening import bench

    bench.time = SimpleNamespace(perf_counter=itertools.count().__next__)
    bench._PASSES = 1


def counts():
    """Return all that was counted so far. The difference of two such results covers the time between them."""
    return Counter(_native.counts())


@dataclass(frozen=True)
class _Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    uuid: str
    # An H100's, for libraries that choose a kernel by a card's speed.
    multi_processor_count: int = 132
    clock_rate: int = 1_980_000
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120


class _Stream:
    """Stands for streams and events alike. Work is done at once, so there is nothing to wait for."""

    def __init__(self, *arguments, **keywords):
        pass

    wait_stream = wait_event = record = wait = synchronize = __init__

    def is_capturing(self):
        return graphs.is_capturing()

    def query(self):
        return True

    def record_event(self, event=None):
        return event or self


class _OnDevice(nullcontext):
    """A process uses one card, so there is none to switch to."""


def _index(device):
    if isinstance(device, int):
        return device
    if device is None or torch.device(device).index is None:
        return _native.current_card()
    return torch.device(device).index


def _properties(device=None):
    card = _machine.card
    return _Properties(card.name, *card.capability, card.bytes, collectives.card_identity(_index(device)))


def _free_and_total(device=None):
    total = _machine.card.bytes
    return total - CONTEXT_BYTES - _native.allocated(), total


def _set_fraction(fraction, device=None):
    _machine.fraction = fraction
    _native.set_capacity(min(int(fraction * _machine.card.bytes), _machine.card.bytes - CONTEXT_BYTES))


def _set_sync_debug_mode(mode):
    _machine.sync_debug_mode = mode
    _native.refuse_waits(mode == "error")


def _trace_without_streams():
    """Dynamo would follow the current stream, and takes only torch's own class for one."""
    from torch._dynamo.variables import streams

    def start_with_none(state):
        state.cur_stream_stack = deque()

    streams.SymbolicStreamState.__init__ = start_with_none


def _nothing(*arguments, **keywords):
    pass


def _replace_torch_cuda():
    generator = _native.generator()
    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: _machine.count,
        "current_device": _native.current_card,
        "set_device": lambda device: _native.set_card(_index(device)),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _machine.card.name,
        "get_device_capability": lambda device=None: _machine.card.capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _machine.card.capability >= (8, 0),
        "mem_get_info": _free_and_total,
        "get_per_process_memory_fraction": lambda device=None: _machine.fraction,
        "set_per_process_memory_fraction": _set_fraction,
        "reset_peak_memory_stats": lambda device=None: _native.reset_peak(),
        "synchronize": lambda device=None: _native.wait_for_device(),
        "get_sync_debug_mode": lambda: _machine.sync_debug_mode,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "current_stream": lambda *_, **__: _Stream(),
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capturing,
        "is_current_stream_capturing": graphs.is_capturing,
    }
    answers |= dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: _native.allocated())
    answers |= dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: _native.peak())
    answers |= dict.fromkeys(["init", "_lazy_init", "empty_cache", "set_stream"], _nothing)
    answers |= {name: type(name, (_Stream,), {}) for name in ("Stream", "Event")}  # Dynamo wants each distinct
    answers |= dict.fromkeys(["device", "device_of", "stream"], _OnDevice)
    vars(torch.cuda).update(answers)
    torch.accelerator.current_stream = lambda *_, **__: _Stream()
    torch.accelerator.synchronize = lambda device=None: _native.wait_for_device()


def _replace_tensor_methods():
    """A CPU build leaves the CUDA branch of these out."""
    resize_on_host = torch.UntypedStorage.resize_
    deep_copy_on_host = torch.Tensor.__deepcopy__

    def resize(storage, size):  # FSDP2 frees and refills its gathered weights so
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        _native.resize_storage(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), size)
        return storage

    def deep_copy(tensor, memo):
        if type(tensor) is torch.Tensor and tensor.is_cuda:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return deep_copy_on_host(tensor, memo)

    torch.UntypedStorage.resize_ = resize
    torch.Tensor.__deepcopy__ = deep_copy
    torch.Tensor.record_stream = _nothing


def _profile_the_host():
    """There are no kernels to trace."""
    profile = torch.profiler.profile
    on_host = [torch.profiler.ProfilerActivity.CPU]
    torch.profiler.profile = lambda activities=None, **options: profile(activities=on_host, **options)
