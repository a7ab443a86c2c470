"""Keeps libraries from importing large packages that a run does not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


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
