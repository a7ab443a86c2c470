"""Tell a null that a tool call had from one that Arrow's schema gave it.

A struct has the keys of all the rows, and a row that lacks one gets a null. So nulls are removed. In a call's
arguments that could change what is trained, so there the row's own definition of the tool is asked.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from truetune.data.schemas.rows import BadRow, tidy
from truetune.data.schemas.tools import read_tools

ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "response")
_TOOL_COLUMNS = ("tools", "functions", "toolconfig", "tool_config")
_AS_JSON = "Parquet and Arrow do not tell a null from a missing key. To be sure, store the arguments as JSON text"


class Struct(dict[str, Any]):
    """A struct's value without its nulls."""

    keys_in_schema: list[str]
    never_filled: set[str]  # keys whose type is null: they are there only because some row wrote that null

    def copy(self) -> Self:
        copied = type(self)(self)
        vars(copied).update(vars(self))
        return copied


def restore_null_arguments(row: dict[str, Any]) -> set[str]:
    """Put back the nulls that the row's calls can be told to have had. Return a sentence for each guess."""
    schemas = _parameter_schemas(row)
    guesses: set[str] = set()
    for column, cell in row.items():
        if tidy(column) not in _TOOL_COLUMNS:
            for name, key, arguments in _calls(cell):
                guesses.update(_restore(arguments, None if key == "response" else schemas.get(name), name))
    return guesses


def _parameter_schemas(row: dict[str, Any]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    for column, cell in row.items():
        if tidy(column) in _TOOL_COLUMNS:
            with suppress(BadRow):  # reading the row reports that
                schemas |= {
                    tool["function"]["name"]: tool["function"].get("parameters") for tool in read_tools(cell) or ()
                }
    return schemas


def _calls(value: object) -> Iterator[tuple[str, str, Struct]]:
    """Yield each call's name, the key of its arguments, and those."""
    if isinstance(value, list):
        for item in value:
            yield from _calls(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in ARGUMENT_KEYS and isinstance(item, Struct) and isinstance(value.get("name"), str):
                yield value["name"], key, item
            elif key != "tools":
                yield from _calls(item)


def _restore(value: object, schema: object, tool: str) -> Iterator[str]:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        for item in value:
            yield from _restore(item, schema.get("items"), tool)
    if not isinstance(value, Struct):
        return
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        properties = None
    nulls = [key for key in value.keys_in_schema if key not in value and (properties is None or key in properties)]
    filled = dict(value)
    value.clear()
    for key in value.keys_in_schema:
        if key in filled:
            value[key] = filled[key]
            yield from _restore(filled[key], (properties or {}).get(key), tool)
        elif key in (schema.get("required") or ()):
            value[key] = None
        elif key in nulls:
            # With no definition, the null is this call's if the call has all the other keys.
            kept = key in value.never_filled and (properties is not None or value.never_filled.issuperset(nulls))
            if kept:
                value[key] = None
            yield f"the null `{key:.60}` of {tool:.60} is {'kept' if kept else 'left out'}. {_AS_JSON}"
