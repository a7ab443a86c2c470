"""Settings for a whole process, which suit those that are ours: the command line and its workers."""

import gc
import sys

from truetune.compat import shorten_imports


def hasten_start() -> None:
    """Make the libraries' imports quick. Left alone, Python scans their million objects for garbage again and again."""
    gc.set_threshold(100_000, 50, 100)
    gc.callbacks.append(_ImportedObjects().skip)
    shorten_imports()


class _ImportedObjects:
    """What a library makes as it is imported lives on, so the collection of young objects need not look at it."""

    def __init__(self) -> None:
        self._modules = len(sys.modules)

    def skip(self, phase: str, _details: dict[str, int]) -> None:
        if phase == "start" and len(sys.modules) > self._modules + 100 and not gc.get_freeze_count():
            self._modules = len(sys.modules)
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, which a full collection still clears
