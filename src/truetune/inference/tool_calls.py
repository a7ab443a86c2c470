"""A completion's text as an assistant's message. How calls are written is learned from the chat template."""

import ast
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from truetune.data.rendering.template import Template, Tools, probe_tool
from truetune.data.rendering.turns import Turns
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message
from truetune.inference.reasoning import ReasoningMarks, split_reasoning

Call = tuple[str, Any]  # a name, and its arguments
Reader = Callable[[str, Tools], list[Call]]  # raises ValueError
_NAME, _KEY, _VALUE, _OTHER_KEY, _NUMBER = "probe_name", "probe_a", "ProbeValue", "probe_b", 7171
_ARGUMENTS = {_KEY: _VALUE, _OTHER_KEY: _NUMBER}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class ResponseParser:
    """Reads calls as JSON, as tagged keys and values, or as Python. `reads_calls` is False for any other template."""

    def __init__(self, template: Template) -> None:
        self.reasoning = ReasoningMarks(template)
        self.opening, self._reader = "", None  # what the first call starts with
        call = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        shown = _answer(template, said("assistant", "") | {"tool_calls": [call]})
        usual = _answer(template, said("assistant", _VALUE)).partition(_VALUE)[0]
        shown = shown.removeprefix(usual).lstrip()
        if _NAME not in shown:
            return
        before = shown.partition(_NAME)[0]
        self.opening = tag.group() if (tag := _TAG.match(before)) else "{" if before.startswith("{") else before
        for reader in _readers(shown):
            self._reader = reader
            if self._calls(shown, None) == [(_NAME, _ARGUMENTS)]:
                return
        self.opening, self._reader = "", None

    @property
    def reads_calls(self) -> bool:
        return self._reader is not None

    def parse(self, text: str, tools: Tools = None, prompt_text: str = "") -> Message:
        """`text` has no stop token. A call that is cut or malformed stays in `content`."""
        thought, text = split_reasoning(self.reasoning.as_think(text), prompt_text)
        reasoning = {"reasoning_content": thought} if thought else {}
        content, opening, rest = text.partition(self.opening) if self.opening else (text, "", "")
        if not opening or not (calls := self._calls(opening + rest, tools)):
            return said("assistant", text) | reasoning
        made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        return said("assistant", content.rstrip()) | reasoning | {"tool_calls": made}

    def _calls(self, text: str, tools: Tools) -> list[Call]:
        try:
            calls = self._reader(text, tools) if self._reader else []
            json.dumps(calls, allow_nan=False)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return []
        return calls if all(isinstance(name, str) and isinstance(given, dict) for name, given in calls) else []


def _answer(template: Template, message: Message) -> str:
    for tools in ([probe_tool(_NAME)], None):  # some templates print calls, and leave the tools to a system message
        with suppress(Dropped):
            return Turns(template).texts([said("user", "Hello"), message], tools)[1]
    return ""


def _readers(shown: str) -> Iterator[Reader]:
    yield _objects
    yield _python
    before, _, after = shown.rpartition(_NAME)
    lead = before[max(before.rfind("<"), before.rfind("["), 0) :]
    names = re.compile(re.escape(lead) + r"([\w.-]+)")
    yield partial(_after_names, names, lambda text, _: json.JSONDecoder().raw_decode(text, text.index("{"))[0])
    if marks := re.fullmatch(f"(.*){_KEY}(.*){_VALUE}(.*){_OTHER_KEY}(.*){_NUMBER}(.*)", after, re.DOTALL):
        to_key, to_value, between, _, closing = marks.groups()
        end = os.path.commonprefix([between, closing])  # noqa: RUF071
        if (tag := _TAG.search(end)) and "<" in to_key:
            start, end = to_key[to_key.rfind("<") :], end[: tag.end()]
            pair = re.compile(rf"{re.escape(start)}([^<>\n]+?){re.escape(to_value)}(.*?){re.escape(end)}", re.DOTALL)
            last = _TAG.search(closing.removeprefix(end))
            yield partial(_after_names, names, partial(_pairs, pair, last.group() if last else ""))


def _objects(text: str, tools: Tools) -> list[Call]:
    """`{"name": ..., "arguments": {...}}`, once or more."""
    calls, at = [], 0
    while (at := text.find("{", at)) >= 0:
        found, at = json.JSONDecoder().raw_decode(text, at)
        given = next((found[key] for key in ("arguments", "parameters", "args") if key in found), None)
        calls.append((found.get("name"), {} if found.keys() == {"name"} and text[0] != "{" else given))
    return calls


def _python(text: str, tools: Tools) -> list[Call]:
    """`name(key=value)`, in a list or a line each, between two tags."""
    if not (tag := _TAG.match(text)):
        return []
    body = text[tag.end() : text.rindex(")") + 1].strip().removeprefix("[")
    nodes = [node for line in ast.parse(body).body for node in _listed(getattr(line, "value", None))]
    if not all(isinstance(node, ast.Call) and not node.args for node in nodes):
        return []
    return [(ast.unparse(node.func), {word.arg: _literal(word.value) for word in node.keywords}) for node in nodes]


def _listed(node: Any) -> list[Any]:
    return list(node.elts) if isinstance(node, ast.Tuple) else [node]


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:  # some templates print values as JSON
        return json.loads(ast.unparse(node))


def _after_names(names: re.Pattern[str], read: Callable[[str, Any], Any], text: str, tools: Tools) -> list[Call]:
    _, *pieces = names.split(text)
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
    return [(name, read(rest, schemas.get(name))) for name, rest in zip(pieces[::2], pieces[1::2], strict=True)]


def _pairs(pair: re.Pattern[str], closing: str, text: str, schema: Any) -> dict[str, Any]:
    """Tagged values have no quotes, so only the tool's schema tells the string 7 from the number."""
    if closing not in text:
        raise ValueError("the call is cut")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    kinds = {key: kind.get("type") for key, kind in dict(properties or {}).items() if isinstance(kind, dict)}
    return {key: value if kinds.get(key) == "string" else _typed(value) for key, value in pair.findall(text)}


def _typed(value: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return value
