"""Tool definitions and calls, in the forms of OpenAI, Anthropic, Gemini and Bedrock, as OpenAI's."""

from typing import Any

from truetune.data.schemas.remarks import Fields, unused
from truetune.data.schemas.rows import BadRow, describe
from truetune.data.schemas.strict_json import embedded

_DECLARATIONS = ("functionDeclarations", "function_declarations")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def read_tools(value: object) -> list[dict[str, Any]] | None:
    """Return tool definitions, each in OpenAI's wrapper."""
    if not value:
        return None
    tools = embedded(value, "`tools`")
    if isinstance(tools, dict) and tools.keys() & {"tools", "functionCallingConfig", "function_calling_config"}:
        with Fields(tools, "tool config") as config:
            tools = config.take("tools")
    if not tools:
        return None
    if not isinstance(tools, list):
        tools = [tools]
    entries = [embedded(tool, "a tool") for tool in tools]
    return [_definition(tool) for entry in entries for tool in _unwrapped(entry)] or None


def read_call(call: object) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, with its arguments as an object."""
    call = embedded(call, "a tool call")
    if not isinstance(call, dict):
        raise BadRow("a tool call has no `name`")
    with Fields(call, "tool call") as fields:
        identity = fields.take("id", "toolUseId")
        if call.get("type") in ("function", "tool_use", "tool_call", "function_call"):
            fields.take("type")
        inner = fields.take("function")
        if isinstance(inner, dict):
            with Fields(inner, "tool call") as inner_fields:
                function = _function(inner_fields)
        else:
            function = _function(fields)
    read = {"type": "function", "function": function}
    if identity is None:
        return read
    return {"id": str(identity)} | read


def _function(fields: Fields) -> dict[str, Any]:
    name = fields.take("name")
    if not isinstance(name, str) or not name:
        raise BadRow("a tool call has no `name`")
    what = f"`arguments` of the call to {name!r:.60}"
    arguments = embedded(fields.take("arguments", "parameters", "input", "args") or {}, what)
    if not isinstance(arguments, dict):
        raise BadRow(f"{what} is {describe(arguments)}, not an object")
    return {"name": name, "arguments": arguments}


def _unwrapped(entry: object) -> list[Any]:
    """Return the definitions inside Bedrock's or Gemini's wrapper."""
    if not isinstance(entry, dict) or not entry.keys() & {"toolSpec", "cachePoint", *_DECLARATIONS}:
        return [entry]
    with Fields(entry, "tool") as fields:
        inner = fields.take("toolSpec", *_DECLARATIONS) or []
    if isinstance(inner, list):
        return _with_json_types(inner)
    return [inner]


def _definition(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        raise BadRow("`tools` must be a list of objects")
    if not isinstance(function.get("name"), str):
        raise BadRow("a tool in `tools` has no name")
    if "function" in tool:
        return tool
    key = next((key for key in _SCHEMAS if key in tool), None)
    if key and "parameters" not in tool:
        schema = tool[key]
        if isinstance(schema, dict) and schema.keys() == {"json"}:
            schema = embedded(schema["json"], "a tool's schema")
        kept = {name: tool[name] for name in ("name", "description") if name in tool}
        unused("tool key", tool.keys() - {key, *kept})
        tool = kept | {"parameters": schema}
    return {"type": "function", "function": tool}


def _with_json_types(value: object) -> Any:
    """Gemini spells a schema's types in capitals, which templates do not know."""
    if isinstance(value, list):
        return list(map(_with_json_types, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item.lower() if key == "type" and item in _GEMINI_TYPES else _with_json_types(item)
        for key, item in value.items()
    }
