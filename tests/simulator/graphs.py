"""CUDA graphs: a replay repeats the recorded work on the same memory, and runs none of the Python around it."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_native = torch.ops.simulator
_open_graphs = []


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        _native.count("graph replays", 1)
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            for work in self.work:
                work()


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        on_device = any(isinstance(each, torch.Tensor) and each.is_cuda for each in tree_leaves((args, result)))
        if on_device and not operator.is_view:
            arguments, keywords, outputs = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))
            record(lambda: _fill(outputs, operator(*arguments, **keywords)))
        return result


def _fill(outputs, values):
    for output, value in zip(tree_leaves(outputs), tree_leaves(values), strict=True):
        if isinstance(output, torch.Tensor):
            output.copy_(value)


@contextmanager
def capturing(graph, **options):
    _native.count("graph captures", 1)
    _open_graphs.append(graph)
    try:
        with _Recorder():
            yield
    finally:
        _open_graphs.pop()


def is_capturing():
    return bool(_open_graphs)


def record(work):
    """Add work to the graph that is being captured, if there is one."""
    if _open_graphs:
        _open_graphs[-1].work.append(work)
