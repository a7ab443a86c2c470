"""A tensor whose values are read or computed only while an operation needs them."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from truetune.compat import map_leaves, tensor_without_data, writes_first_argument

_aten = torch.ops.aten
_stacks: deque[Tensor] = deque(maxlen=3)  # a loop over experts slices each of a layer's stacked weights many times


class _Value:
    """The values of one or more lazy tensors. They are computed again once nobody holds the last result."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.written: Tensor | None = None  # once it is changed in place, it has to stay in memory
        self._latest: Callable[[], Tensor | None] = lambda: None

    def get(self) -> Tensor:
        found = self._latest() if self.written is None else self.written
        if found is None:
            found = self.compute()
            self._latest = weakref.ref(found)
        return found


class LazyTensor(Tensor):
    """A model made of these runs in the memory of its largest tensor, with no change to its code."""

    source: _Value

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, compute: "Callable[[], Tensor] | _Value") -> Self:
        tensor = tensor_without_data(cls, shape, dtype)
        tensor.source = compute if isinstance(compute, _Value) else _Value(compute)
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), torch.nn.Parameter(value_of(self).clone(), self.requires_grad))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if getattr(value, "source", None) is not self.source:
            self.source.written = value_of(value).to(self.dtype).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if not isinstance(first, cls):
            return _on_values(operation, args, kwargs)
        if operation in (_aten.detach.default, _aten.alias.default):
            return cls(first.shape, first.dtype, first.source)
        if operation.overloadpacket is _aten.set_:  # as `parametrize` does, to itself
            first.data = args[1]
            return first
        if writes_first_argument(operation):
            if first.source.written is None:
                first.source.written = value_of(first).clone()
            _on_values(operation, args, kwargs)
            return first
        if first.ndim > 2 and operation.overloadpacket in (_aten.select, _aten.index):
            _stacks.append(value_of(first))
        return _on_values(operation, args, kwargs)


def _on_values(operation: Callable[..., Any], args: object, kwargs: object) -> Any:
    args, kwargs = map_leaves(LazyTensor, value_of, (args, kwargs or {}))
    return operation(*args, **kwargs)


def value_of(tensor: Tensor) -> Tensor:
    """Return a plain tensor on the CPU. It may be shared, so it is not to be written to."""
    if isinstance(tensor, LazyTensor):
        return tensor.source.get()
    return tensor.detach().cpu()


def lazily(tensor: Tensor, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """Apply `change`, which keeps the shape, each time that the values are needed."""
    return LazyTensor(tensor.shape, dtype or tensor.dtype, lambda: change(value_of(tensor)))


def release() -> None:
    """After a forward pass, let go of the last stacks of experts."""
    _stacks.clear()
