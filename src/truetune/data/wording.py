"""Counts, lists and sizes as messages word them."""

from collections.abc import Sequence

_LISTED_NAMES = 20
_QUOTED_CHARACTERS = 100


def count_rows(count: int) -> str:
    """Return "1 row" or "1,200 rows"."""
    if count == 1:
        return "1 row"
    return f"{count:,} rows"


def listed(names: Sequence[str]) -> str:
    """Join the first names, and count the rest."""
    shown = ", ".join(names[:_LISTED_NAMES])
    if len(names) > _LISTED_NAMES:
        return f"{shown} and {len(names) - _LISTED_NAMES:,} more"
    return shown


def listed_columns(names: Sequence[object]) -> str:
    """List a row's columns, whose names can be of any type and length."""
    return listed([f"{name!s:.60}" for name in names]) or "none"


def quoted(text: str) -> str:
    """Quote a text on one line, or the start of a long one."""
    if len(text) > _QUOTED_CHARACTERS:
        return f"{text[:_QUOTED_CHARACTERS]!r}..."
    return repr(text)


def in_bytes(size: int) -> str:
    """Return a size as "12 kB", "3.4 MB" or "5.6 GB"."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:.1f} MB"
    return f"{size / 1e3:.0f} kB"
