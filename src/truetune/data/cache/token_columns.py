"""A path's per-token columns as bytes. One that follows from the path itself takes no space."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import TokenPath
from truetune.data.schemas.shapes import IGNORED_LABEL

Schema = tuple[tuple[str, str], ...]  # each column's name, with its dtype or how it is derived
_DERIVED: dict[str, Callable[[TokenPath], NDArray[np.int64]]] = {
    "tokens": lambda path: path.tokens,
    "ones": lambda path: np.ones_like(path.tokens),
    "labels": lambda path: np.where(path.trained, path.tokens, IGNORED_LABEL),
    "trained": lambda path: path.trained.astype(np.int64),
    "zeros": lambda path: np.zeros_like(path.tokens),
    "positions": lambda path: np.arange(len(path), dtype=np.int64),
}


def pack_columns(path: TokenPath) -> tuple[Schema, bytes]:
    """Return the schema of a path's columns, and the bytes of those that cannot be derived."""
    schema = []
    stored = b""
    for name, values in sorted(path.columns.items()):
        if values.dtype.hasobject:  # whole numbers past 64 bits, which no tensor holds
            continue
        rule = _rule_for(path, values)
        schema.append((name, rule or values.dtype.str))
        if not rule:
            stored += values.tobytes()
    return tuple(schema), stored


def _rule_for(path: TokenPath, values: NDArray[Any]) -> str | None:
    if values.dtype != np.int64:
        return None
    return next((rule for rule, derive in _DERIVED.items() if np.array_equal(derive(path), values)), None)


def unpack_columns(path: TokenPath, schema: Sequence[Sequence[str]], stored: NDArray[np.uint8]) -> dict[str, Any]:
    """Read a path's per-token columns. `stored` begins with this path's bytes."""
    columns = {}
    at = 0
    for name, kind in schema:
        if kind in _DERIVED:
            columns[name] = _DERIVED[kind](path)
        else:
            columns[name] = np.frombuffer(stored, kind, len(path), at).copy()
            at += columns[name].nbytes
    return columns
