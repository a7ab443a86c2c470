"""JSON that keeps what was written, and refuses what would be lost."""

import json
from typing import Any

from truetune.data.schemas.rows import BadRow, ClassIndex, WrittenFloat

MAX_DEPTH = 64
CLASS_KEY = "$class_label"  # of an object that holds a class's number and name, in rows that were written from memory
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_SLIPS = {
    "```": "it has a Markdown fence",
    **dict.fromkeys(("//", "/*", "#"), "it has a comment"),
    **dict.fromkeys(("'", "“"), 'a string must be in straight double quotes, "like this"'),
    **dict.fromkeys(("True", "False", "None"), "it has Python's True, False or None, for true, false or null"),
}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | ClassIndex:
    match pairs:
        case [(key, [int(index), str(name)])] if key == CLASS_KEY:
            return ClassIndex.named(index, name)
    made = dict(pairs)
    if len(made) < len(pairs):
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if seen.setdefault(key, value) != value:
                raise BadRow(f"the key {key!r:.60} is given twice, with different values")
    return made


# pandas writes a missing value as NaN, and people leave real tabs and line breaks inside strings.
DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=WrittenFloat.parse,
    parse_constant=lambda name: None if name == "NaN" else WrittenFloat.parse(name),
    strict=False,
)


def check_depth(value: Any) -> None:
    """Refuse a value that is nested so deep that later code could run out of stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent)]
    raise BadRow(TOO_DEEP)


def syntax_error(error: Exception) -> BadRow:
    """Word what the decoder raised."""
    if isinstance(error, RecursionError):
        return BadRow(TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        return BadRow(f"it is not valid JSON ({_cause(error)})")
    if isinstance(error, BadRow):
        return error
    return BadRow("it holds a number with too many digits")


def _cause(error: json.JSONDecodeError) -> str:
    here = error.doc[error.pos : error.pos + 20]
    for start, slip in _SLIPS.items():
        if here.startswith(start):
            return slip
    if here[:1] in ("}", "]") and error.doc[max(error.pos - 200, 0) : error.pos].rstrip().endswith(","):
        return f"a comma comes just before {here[0]}"
    where = f"column {error.colno}, before {here!r}" if here else "its end"
    return f"{error.msg.removesuffix(' at')} at {where}"


def parse(text: str) -> Any:
    """Return the value of a JSON text, or raise `BadRow`."""
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise syntax_error(error) from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def embedded(value: object, what: str) -> Any:
    """Return a list or object, which a table's cell holds as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse(value)
    except BadRow as error:
        raise error.within(f"{what} is a string, and ") from None
