"""A setting's other spellings, and the slips of the finger that may be taken for one."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from truetune.config.run_config import ALIASES, FIELDS

PRECISION_FLAGS = ("bf16", "fp16")


def plain_key(key: object) -> str:
    """Return a key in lower case, with underscores for its hyphens."""
    return str(key).strip().lower().replace("-", "_")


def canonical(key: str) -> str:
    """Return a setting's own name, from any spelling of it. Another key stays as it is."""
    return ALIASES.get(plain_key(key), plain_key(key))


def is_setting(key: str) -> bool:
    """Return whether the key is a setting, in any of its spellings."""
    return canonical(key) in FIELDS or canonical(key) in PRECISION_FLAGS


def meant(typed: str, names: Iterable[str]) -> str | None:
    """Return the name that `typed` misspells.

    One that only looks alike, as max_steps does min_steps, is never offered.
    """
    found = {canonical(name): name for name in names if _misspells(typed, name)}
    if len(found) == 1:
        return next(iter(found))
    return None


def _misspells(typed: str, name: str) -> bool:
    """Tell whether the two differ in their underscores alone, or by a slip in one word."""
    if typed.replace("_", "") == name.replace("_", ""):
        return True
    if typed.count("_") != name.count("_") or re.sub(r"\D", "", typed) != re.sub(r"\D", "", name):
        return False
    differing = [pair for pair in zip(typed.split("_"), name.split("_"), strict=True) if pair[0] != pair[1]]
    word, right = differing[0]
    alike = set(word) == set(right) or SequenceMatcher(None, word, right).ratio() >= 0.8
    return len(differing) == 1 and word[:1] == right[:1] and abs(len(word) - len(right)) <= 1 and alike
