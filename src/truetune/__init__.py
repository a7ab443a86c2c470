"""Train causal language models: no silent mistakes, no wasted work, the same result on any layout."""

import importlib
from typing import TYPE_CHECKING

from truetune.errors import InputError, Interrupted, RunError, TruetuneError
from truetune.version import __version__ as __version__

if TYPE_CHECKING:
    from truetune.api import evaluate, generate, inspect, plan, tokenize, train
    from truetune.chat import Chat
    from truetune.comparing import compare
    from truetune.exporting.command import export
    from truetune.exporting.verification.command import verify
    from truetune.sweeps.command import sweep
    from truetune.training.trainer import Trainer

__all__ = [
    "Chat",
    "InputError",
    "Interrupted",
    "RunError",
    "Trainer",
    "TruetuneError",
    "compare",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "plan",
    "sweep",
    "tokenize",
    "train",
    "verify",
]


# Each is imported on first use, so that the command line starts at once.
_MODULE_OF = {
    "Chat": "truetune.chat",
    "Trainer": "truetune.training.trainer",
    "compare": "truetune.comparing",
    "sweep": "truetune.sweeps.command",
    "export": "truetune.exporting.command",
    "verify": "truetune.exporting.verification.command",
    **dict.fromkeys(("evaluate", "generate", "inspect", "plan", "tokenize", "train"), "truetune.api"),
}

if not TYPE_CHECKING:  # a type checker that saw it would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'truetune' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
