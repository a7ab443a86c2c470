"""CUDA graphs on a CPU: a replay repeats the recorded operators on the same tensors, and runs none of the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from truetune.kernels.cuda.capture import Uncapturable


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise Uncapturable("it waits for the device")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                if not operator.is_view:
                    for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor):
                            old.copy_(new)


def record(work):
    work()
    with _Recording() as recording:
        result = work()
    return lambda: recording.replay() or result
