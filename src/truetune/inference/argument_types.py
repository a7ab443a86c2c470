"""Give a tool's argument the type that its JSON Schema asks for."""

import ast
import json
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def typed_argument(text: str, name: str, parameters: Schema) -> object:
    """Return the value of the argument `name`. Only the tool's schema tells the string 7 from the number."""
    allowed = _allowed_types(name, parameters)
    value = _whole_if_wanted(_literal(text), allowed)
    if "string" in allowed and (isinstance(value, str) or _JSON_TYPES[type(value)] not in allowed):
        return text
    return value


def retyped_argument(value: object, name: str, parameters: Schema) -> object:
    """Return a value that came with a type, such as "4" in JSON, in its schema's type where that loses nothing."""
    allowed = _allowed_types(name, parameters)
    if _JSON_TYPES.get(type(value)) in allowed:
        return value
    if type(value) is int and "string" in allowed:
        return str(value)
    converted = _literal(value) if isinstance(value, str) else value
    converted = _whole_if_wanted(converted, allowed)
    if _JSON_TYPES.get(type(converted)) in allowed:
        return converted
    return value


def _allowed_types(name: str, parameters: Schema) -> set[str]:
    allowed: set[str] = set()
    for schema in _alternatives(parameters, parameters):
        properties = schema.get("properties")
        own = properties.get(name) if isinstance(properties, dict) else None
        for alternative in _alternatives(own or schema.get("additionalProperties"), parameters):
            allowed |= _types(alternative)
    if "number" in allowed:
        allowed.add("integer")
    return allowed


def _whole_if_wanted(value: object, allowed: set[str]) -> object:
    if isinstance(value, float) and value.is_integer() and "integer" in allowed and "number" not in allowed:
        return int(value)
    return value


def _alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return a schema, and all that it combines or refers to."""
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        each = waiting.pop()
        if not isinstance(each, dict) or id(each) in found:
            continue
        found[id(each)] = each
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _as_list(each.get(keyword, []))
        if isinstance(each.get("$ref"), str):
            waiting.append(_referred(each["$ref"], root))
    return list(found.values())


def _referred(pointer: str, root: Schema) -> object:
    found: object = root
    for key in pointer.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _types(schema: Schema) -> set[str]:
    names = {str(name).lower() for name in _as_list(schema.get("type", []))}
    values = _as_list(schema.get("enum", []))
    if "const" in schema:
        values = [*values, schema["const"]]
    if schema.get("nullable"):  # OpenAPI's spelling, which transformers writes
        names.add("null")
    return names | {_JSON_TYPES.get(type(value), "") for value in values}


def _as_list(value: object) -> list[object]:
    if isinstance(value, list):
        return value
    return [value]


def _literal(text: str) -> object:
    """Read JSON, or what Python prints, since templates write both. Anything else is a string."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
        return value
    if text.strip().startswith(("[", "{")) or text.strip() in ("True", "False", "None"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    return text
