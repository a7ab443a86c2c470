"""Train causal language models: no silent mistakes, no wasted work, the same result on any layout."""

import importlib
from typing import TYPE_CHECKING, Any

from truetune.errors import InputError, Interrupted, RunError, TruetuneError

if TYPE_CHECKING:
    from truetune.api import evaluate, generate, inspect, plan, tokenize, train
    from truetune.exporting.command import export
    from truetune.inference.chat import Chat
    from truetune.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "Chat",
    "InputError",
    "Interrupted",
    "RunError",
    "Trainer",
    "TruetuneError",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "plan",
    "tokenize",
    "train",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts at once.
    if name == "export":
        return importlib.import_module("truetune.exporting.command").export
    if name == "Chat":
        return importlib.import_module("truetune.inference.chat").Chat
    if name == "Trainer":
        return importlib.import_module("truetune.training.trainer").Trainer
    if name in __all__:
        return getattr(importlib.import_module("truetune.api"), name)
    raise AttributeError(f"module 'truetune' has no attribute {name!r}")
