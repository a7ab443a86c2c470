"""Chats in the OpenAI, ShareGPT and transcript forms, as the messages that templates take."""

import json
import re
from typing import Any

from truetune.data.schemas.rows import BadRow, Message, describe
from truetune.data.schemas.strict_json import embedded

MAX_MESSAGES = 10_000
NO_CONTENT = "no_content"  # marks a tool call that came with no `content`, which some templates tell from an empty one
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    "system": "system",
    "developer": "developer",
}
_MEDIA_KEYS = ("image", "images", "audio", "video")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_messages(value: Any, column: str) -> list[Message]:
    value = embedded(value, f"`{column}`")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"`{column}` is {describe(value)}, not a list of messages")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"`{column}` has {len(value):,} messages; the limit is {MAX_MESSAGES:,}")
    messages = []
    for number, entry in enumerate(value, 1):
        try:
            messages.append(_message(entry))
        except BadRow as fault:
            raise BadRow(f"message {number} of `{column}`: {fault}") from None
    return messages


def read_transcript(text: str) -> list[Message] | None:
    """The messages of a `Human: ... Assistant: ...` transcript, or None for other text."""
    before, *turns = _SPEAKER.split(text)
    if before or turns[:1] != ["Human"] or "Assistant" not in turns[::2]:
        return None
    return [said(_ROLES[speaker.lower()], words) for speaker, words in zip(turns[::2], turns[1::2], strict=True)]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool definitions, each in OpenAI's wrapper."""
    tools = embedded(value, "`tools`") if value else None
    if not tools:
        return None
    if not isinstance(tools, list):
        tools = [tools]
    tools = [embedded(tool, "a tool") for tool in tools]
    for tool in tools:
        if not isinstance(tool, dict) or not isinstance(function := tool.get("function", tool), dict):
            raise BadRow("`tools` must be a list of objects")
        if not isinstance(function.get("name"), str):
            raise BadRow("a tool in `tools` has no name")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(entry: Any) -> Message:
    if not isinstance(entry, dict):
        raise BadRow(f"it is {describe(entry)}, not an object with `role` and `content`")
    given = {key.lower(): value for key, value in entry.items() if value is not None}
    name = given.pop("role", None) or given.pop("from", None)
    if not isinstance(name, str):
        raise BadRow("it has no `role`")
    if (role := _ROLES.get(name.strip().lower())) is None:
        raise BadRow(f"its role is {name!r:.40}, not system, developer, user, assistant or tool")
    content = given.pop("content") if "content" in given else given.pop("value", None)
    if role == "call":
        role, given["tool_calls"], content = "assistant", content, ""
    if not given and isinstance(content, str):
        return said(role, content)
    return _full_message(role, content, given)


def _full_message(role: str, content: Any, given: dict[str, Any]) -> Message:
    if media := next((key for key in _MEDIA_KEYS if given.get(key)), None):
        raise BadRow(f"it has `{media}`, and only text can be trained")
    calls = given.get("tool_calls") or given.get("function_call")
    reasoning = next((given[key] for key in REASONING_KEYS if given.get(key)), "")
    if not isinstance(reasoning, str):
        raise BadRow(f"its reasoning is {describe(reasoning)}, not a string")
    silent = content is None and bool(calls)
    if content is None and not (content := given.get("refusal", "")) and not (calls or reasoning):
        raise BadRow("it has no `content`")
    if role == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, thought = _text_of(content)
    message = said(role, text)
    if (reasoning or thought or calls) and role != "assistant":
        raise BadRow(f"only an assistant's message can have reasoning or tool calls, and this is the {role}'s")
    if (reasoning + thought).strip():
        message["reasoning_content"] = reasoning + thought
    if calls:
        calls = embedded(calls, "its tool call")
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        message |= {NO_CONTENT: True} if silent else {}
    message |= {key: str(given[key]) for key in ("name", "tool_call_id") if key in given}
    if (weight := given.get("weight", 1)) not in (0, 1):
        raise BadRow(f"its `weight` is {weight!r:.40}, not 0 or 1")
    return message if weight else message | {"weight": 0}


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "image_url", "input_audio")
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _text_of(content: Any) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if isinstance(content, str):
        return content, ""
    if not isinstance(content, list):
        raise BadRow(f"its `content` is {describe(content)}, not a string or a list of parts")
    text: list[str] = []
    thought: list[str] = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise BadRow(f"a part of its `content` is {describe(part)}")
        kind = part.get("type") or ("text" if "text" in part else next(iter(part), "empty"))
        if kind not in ("text", "input_text", "output_text", "thinking", "reasoning"):
            raise BadRow(f"it has a part of type {kind!r:.40}, and only text can be trained")
        if not isinstance(words := part.get("text", part.get(kind)), str):
            raise BadRow(f"a {kind} part of its `content` has no text")
        (thought if kind in ("thinking", "reasoning") else text).append(words)
    return "".join(text), "".join(thought)


def _call(call: Any) -> dict[str, Any]:
    call = embedded(call, "a tool call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
        raise BadRow("a tool call has no `name`")
    what = f"`arguments` of the call to {name!r:.60}"
    arguments = embedded(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, dict):
        raise BadRow(f"{what} is {describe(arguments)}, not an object")
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}
