"""Weights that a sharded loader has set aside. Code that needs a whole matrix asks for it here, a module at a time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from torch import nn

Gather = Callable[[nn.Module], AbstractContextManager[object]]

_gather: ContextVar[Gather] = ContextVar("gather", default=nullcontext)


def whole_weights(module: nn.Module) -> AbstractContextManager[object]:
    """Give a module's own weights their values inside the block. Changes to them last. Every rank enters this."""
    return _gather.get()(module)


@contextmanager
def gathering_with(gather: Gather) -> Iterator[None]:
    """Have `gather` serve `whole_weights` inside the block."""
    token = _gather.set(gather)
    try:
        yield
    finally:
        _gather.reset(token)
