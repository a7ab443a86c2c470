"""The form of a judge's reply, and how it is read. Only a reply's end counts, as the rest may quote the answer."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from truetune.rl.rewards.final_answer import without_reasoning

_KEYS = ("result", "score", "label", "winner")
_LONGEST_REPLY = 1 << 16  # characters that are searched
_LAST_LINE = re.compile(rf"(?:final\s+)?(?:{'|'.join(_KEYS)}|rating|verdict)\s*[:=]\s*(.+)", re.IGNORECASE)
_NUMBER = re.compile(r"([-+]?(?:\d+(?:\.\d+)?|\.\d+))(?:\s*(?:/|out of)\s*\d+)?")
_DECORATION = " \t*_`\"'[]"
_OBJECT_START = re.compile(r'\{\s*"')


def reply_schema(**properties: Mapping[str, object]) -> dict[str, object]:
    """Return the schema of an object that has exactly these keys, in this order, as strict mode wants it."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def read_score(reply: str) -> float | None:
    """Return the number that a reply ends with, or None.

    Examples:
        >>> read_score('{"reasoning": "It has 3 errors.", "score": 0.5}'), read_score("It has 3 errors.")
        (0.5, None)
    """
    value = _conclusion(reply)
    if isinstance(value, str):
        number = _NUMBER.fullmatch(value.strip())
        value = number[1] if number else None
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    score = float(str(value))
    return score if math.isfinite(score) else None


def read_label(reply: str, labels: Sequence[str]) -> str | None:
    """Return the one of `labels` that a reply ends with, or None."""
    value = _conclusion(reply)
    if not isinstance(value, str):
        value = json.dumps(value) if isinstance(value, bool | int) else None
    if value is None or value in labels:
        return value
    alike = [label for label in labels if label.casefold() == value.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def _conclusion(reply: str) -> object:
    """Return the value in the JSON object that ends a reply, in a last line such as `Score: 4`, or in its only line."""
    text = without_reasoning(reply)[-_LONGEST_REPLY:].removesuffix("```").strip()
    for start in _OBJECT_START.finditer(text if text.endswith("}") else ""):
        with suppress(ValueError, RecursionError):
            found = json.loads(text[start.start() :])
            return next((found[key] for key in _KEYS if key in found), None)
    lines = text.replace("**", "").splitlines()
    stated = None
    if lines:
        stated = _LAST_LINE.fullmatch(lines[-1].strip(_DECORATION))
    if stated:
        return stated[1].removesuffix(".").strip(_DECORATION)
    if len(lines) == 1:
        return lines[0].removesuffix(".").strip(_DECORATION)
    return None
