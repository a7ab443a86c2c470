"""A message's content: a string, or parts as OpenAI, Anthropic, Gemini, Bedrock and LLaMA-Factory write them."""

import json
from dataclasses import dataclass, field
from typing import Any

from truetune.data.schemas.remarks import Fields, note, unused
from truetune.data.schemas.rows import BadRow, Message, describe
from truetune.data.schemas.tools import read_call

FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
WHOLE_OR_NOT = "An answer is trained whole, or not at all"
_TRAINED_KEYS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
    *("train", "training", "trainable", "masked"),
)
_TEXT = ("text", "input_text", "output_text")
_THOUGHT = ("thinking", "reasoning")
_CALLS = ("toolUse", "functionCall", "function_call")
_RESULTS = ("toolResult", "functionResponse", "function_response")
_OPAQUE = ("cachePoint", "redacted_thinking")  # nothing in them can be read
_MEDIA = ("image", "image_url", "input_audio")


@dataclass
class Content:
    """What a message's parts hold, by kind."""

    text: str = ""
    thought: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # a tool's messages, which came inside this one
    trained: set[bool] = field(default_factory=set)  # of each part


def read_content(value: object) -> Content:
    """Return what a string or a list of parts holds."""
    if isinstance(value, str):
        return Content(value)
    if not isinstance(value, list):
        raise BadRow(f"its `content` is {describe(value)}, not a string or a list of parts")
    content = Content()
    for part in value:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise BadRow(f"a part of its `content` is {describe(part)}")
        _add(part, content)
    return content


def trained_marks(fields: Fields) -> dict[str, bool]:
    """Return the keys that say whether this is trained.

    Each trainer has its own key for a message or a part that is context only.
    """
    marks = {}
    for key in filter(fields.__contains__, _TRAINED_KEYS):
        value = fields.take(key)
        flag = FLAGS.get(str(value).lower())
        if flag is None:
            raise BadRow(f"its `{key}` is {value!r:.40}, not 0 or 1. {WHOLE_OR_NOT}")
        marks[key] = not flag if key == "masked" else flag
    return marks


def tool_output(value: object) -> Any:
    """Return what a tool gave as JSON, unless it is text or parts."""
    kinds = (*_TEXT, *_MEDIA, "tool_result")
    if isinstance(value, list) and any(isinstance(part, dict) and _is_part(part, kinds) for part in value):
        return value
    if isinstance(value, str):
        return value
    return _json(value)


def _is_part(part: dict[str, Any], kinds: tuple[str, ...]) -> bool:
    return part.get("type") in kinds or any(key in part for key in _RESULTS)


def _add(part: dict[str, Any], content: Content) -> None:
    """Add a part to `content`. Bedrock's and Gemini's have no `type`, and are known by their key."""
    keyed = (key for key in ("text", *_CALLS, *_RESULTS, "reasoningContent") if part.get(key) is not None)
    kind = part.get("type") or next(keyed, None) or next(iter(part), "empty")
    if kind in _OPAQUE:
        unused("part", [kind])
    elif kind == "tool_result":
        content.results.append(_result(part))
    elif kind == "tool_use" or (kind == "tool_call" and "name" in part):
        content.calls.append(read_call({key: each for key, each in part.items() if key not in _TRAINED_KEYS}))
        content.trained.add(all(trained_marks(Fields(part, "part")).values()))
    else:
        with Fields(part, "part") as fields:
            fields.take("type")
            content.trained.add(all(trained_marks(fields).values()))
            _add_fields(kind, fields, content)


def _add_fields(kind: object, fields: Fields, content: Content) -> None:
    if kind in (*_CALLS, "tool_call"):
        content.calls.append(read_call(fields.take(kind, "value")))
    elif kind in _RESULTS:
        content.results.append(_result(fields.take(kind)))
    elif kind == "json":
        content.text += _json(fields.take(kind))
    elif kind == "reasoningContent":
        with Fields(_object(fields.take(kind), kind), "part") as reasoning:
            block = reasoning.take("reasoningText", default={"text": ""})
        with Fields(_object(block, kind), "part") as inner:
            content.thought += _words(inner, kind)
    elif kind in _THOUGHT or (kind in _TEXT and fields.take("thought")):
        content.thought += _words(fields, kind)
    elif kind in _TEXT:
        words = _words(fields, kind)
        if content.calls and words.strip():
            note("text follows a tool call in one message, and is put before it")
        content.text += words
    else:
        raise BadRow(f"it has a part of type {kind!r:.40}, which cannot be used here")


def _words(fields: Fields, kind: str) -> str:
    words = fields.take("text", kind, "value")
    if not isinstance(words, str):
        raise BadRow(f"a {kind} part of its `content` has no text")
    return words


def _result(part: Any) -> Message:
    """Return a tool's result that came as a part, as a message of its own."""
    with Fields(_object(part, "tool result"), "tool result") as fields:
        fields.take("type")
        if "response" in fields:
            output = _json(fields.take("response"))
        else:
            output = fields.take("content", default="")
        message = {"role": "tool", "content": read_content(output).text}
        if part.get("status", "success") == "success" and not part.get("is_error"):
            fields.take("status", "is_error")  # a result is taken for a success anyway
        given = {"name": fields.take("name"), "tool_call_id": fields.take("tool_use_id", "id")}
    return message | {key: str(value) for key, value in given.items() if value is not None}


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"a {what} part of its `content` is {describe(value)}, not an object")
    return value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
