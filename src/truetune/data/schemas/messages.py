"""Chats in the forms that trainers and tuning services take, as the messages that templates take."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from truetune.data.schemas.parts import WHOLE_OR_NOT, Content, read_content, tool_output, trained_marks
from truetune.data.schemas.remarks import Fields, note
from truetune.data.schemas.rows import BadRow, Chat, Message, describe
from truetune.data.schemas.strict_json import embedded
from truetune.data.schemas.tools import read_call
from truetune.data.schemas.tools import read_tools as read_tools

MAX_MESSAGES = 10_000  # in a chat; also of its tool calls, and of its tools
MAX_CHAT_CHARACTERS = 32 * 2**20
NO_CONTENT = "no_content"  # marks a tool call that came with no `content`, which some templates tell from an empty one
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {  # in the order in which they speak
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_TURN_KEYS = (
    ("system", ("system",)),
    ("user", ("user", "human", "input")),
    ("assistant", ("assistant", "gpt", "bot", "output")),
)
_SPAN_KEYS = ("train_detail", "training_detail", "reasoning_training_detail")
_MEDIA_KEYS = ("image", "images", "audio", "video")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# Python's spelling is matched too.
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["'])""", re.DOTALL
)
_WRITTEN_STRUCTURE = re.compile(
    r"""\s*(\[\s*)?\{(\s*["'](messages|conversations)["']\s*:\s*\[\s*\{)?"""
    r"""\s*["'](role["']\s*:\s*["'](system|user|assistant)|from["']\s*:\s*["'](human|gpt)|type["']\s*:\s*["']text)["']"""
)


def said(role: str, content: str) -> Message:
    """Return a message that has words alone."""
    return {"role": role, "content": content}


def opens_with_system(messages: Sequence[Mapping[str, object]]) -> bool:
    """Return whether the first message is the system's or the developer's."""
    return bool(messages) and messages[0]["role"] in ("system", "developer")


def with_system(messages: Sequence[Mapping[str, object]], system_prompt: str | None) -> list[Any]:
    """Return the messages, after `system_prompt` if they have no system message."""
    if not system_prompt or opens_with_system(messages):
        return list(messages)
    return [said("system", system_prompt), *messages]


def system_text(chat: Chat) -> str:
    """Return the text of the system message that a chat opens with. It is empty if there is none."""
    if chat.messages and chat.messages[0]["role"] == "system":
        return str(chat.messages[0]["content"])
    return ""


def check_size(chat: Chat) -> None:
    """Refuse a chat that is past the limits, before a template or a tokenizer sees it."""
    counts = {
        "tool calls": sum(len(message.get("tool_calls", ())) for message in chat.messages),
        "tools": len(chat.tools or ()),
    }
    for what, count in counts.items():
        if count > MAX_MESSAGES:
            raise BadRow(f"it has {count:,} {what}; the limit is {MAX_MESSAGES:,}")
    characters = _characters([chat.messages, chat.tools])
    if characters > MAX_CHAT_CHARACTERS:
        raise BadRow(f"it has {characters:,} characters; the limit for a chat is {MAX_CHAT_CHARACTERS:,}")


def _characters(value: object) -> int:
    if isinstance(value, dict):
        return sum(len(str(key)) + _characters(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 1


def spells_messages(value: object) -> bool:
    """Return whether `value` is a list of messages that was written as a string."""
    return isinstance(value, str) and bool(_WRITTEN_MESSAGES.match(value))


def note_brackets(value: object, what: str) -> None:
    """Note a string that looks like a chat, a message or its parts. That may be meant, so it stays text."""
    if isinstance(value, str) and (_WRITTEN_STRUCTURE.match(value) or spells_messages(value)):
        note(f"{what} looks like messages or their parts, but is read as text, with its brackets")


def is_message(entry: object) -> bool:
    """Return whether a value has a known role, and content or tool calls."""
    if not isinstance(entry, dict) or not entry.keys() & {"content", "value", "parts", "tool_calls"}:
        return False
    return str(entry.get("role") or entry.get("from")).lower() in _ROLES


def read_messages(value: object, column: str) -> list[Message]:
    """Return a chat in any of its forms as the messages that templates take. `column` names it in an error."""
    value = embedded(value, f"`{column}`")
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRow(f"`{column}` is {describe(value)}, not a list of messages")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"`{column}` has {len(value):,} messages; the limit is {MAX_MESSAGES:,}")
    messages: list[Message] = []
    for number, entry in enumerate(value, 1):
        try:
            for message in _messages(entry):
                _append(messages, message)
        except BadRow as error:
            raise error.within(f"message {number} of `{column}`: ") from None
    return messages


def read_system(value: list[Any] | dict[str, Any]) -> str:
    """Read a `system` column that holds parts, or a message."""
    if isinstance(value, dict):
        with Fields(value, "message") as fields:
            fields.take("role")
            value = fields.take("parts", "content", "text")
    try:
        return read_content(value).text
    except BadRow as error:
        raise error.within("`system`: ") from None


def read_transcript(text: str) -> list[Message] | None:
    """Return the messages of a `Human: ... Assistant: ...` transcript, or None for other text."""
    before, *turns = _SPEAKER.split(text)
    if before or turns[:1] != ["Human"] or "Assistant" not in turns[::2]:
        return None
    note("text that begins with `Human:` is read as a transcript, turn by turn")
    return [said(_ROLES[speaker.lower()], words) for speaker, words in zip(turns[::2], turns[1::2], strict=True)]


def _append(messages: list[Message], new: Message) -> None:
    """Some formats give each tool call a message of its own. The model writes them in one turn."""
    if not messages or messages[-1]["role"] != "assistant" or new["role"] != "assistant":
        messages.append(new)
        return
    last = messages[-1]
    if "tool_calls" not in new or new["content"].strip() or last.get("weight") != new.get("weight"):
        note("two of the assistant's messages follow each other, and each is a turn of its own")
        messages.append(new)
        return
    last.setdefault("tool_calls", []).extend(new["tool_calls"])
    if "reasoning_content" in new:
        thoughts = [message["reasoning_content"] for message in (last, new) if "reasoning_content" in message]
        last["reasoning_content"] = "\n".join(thoughts)


def _messages(entry: object) -> list[Message]:
    """Return the messages that one entry of a chat stands for."""
    if not isinstance(entry, dict):
        raise BadRow(f"it is {describe(entry)}, not an object with `role` and `content`")
    if len(entry) == 2 and isinstance(entry.get("content"), str) and entry.get("role") in ("user", "assistant"):
        note_brackets(entry["content"], "a message's content")
        return [said(entry["role"], entry["content"])]
    with Fields(entry, "message") as fields:
        name = fields.take("role", "from", default="user" if "parts" in fields else None)
        turn = _turn(fields) if name is None else []
        if turn:
            return turn
        if not isinstance(name, str):
            raise BadRow("it has no `role`")
        role = _ROLES.get(name.strip().lower())
        if role is None:
            raise BadRow(f"its role is {name!r:.40}, not system, developer, user, assistant or tool")
        return _spoken(role, fields)


def _turn(fields: Fields) -> list[Message]:
    """Read a question and its answer that are in one object."""
    messages = []
    for role, keys in _TURN_KEYS:
        text = fields.take(*keys)
        if text is None:
            continue
        if not isinstance(text, str):
            raise BadRow(f"a side of its turn is {describe(text)}, not a string")
        if text or role != "system":
            messages.append(said(role, text))
    if messages:
        messages[-1] |= _weight(messages[-1]["role"], fields)
    return messages


def _spoken(role: str, fields: Fields) -> list[Message]:
    """Return the message, after any results of tools that it carries."""
    for key in _MEDIA_KEYS:
        if fields.take(key):
            raise BadRow(f"it has `{key}`, and only the text and images in its `content` can be trained")
    value = fields.take(next((key for key in ("content", "value") if key in fields), "parts"))
    if role == "call":
        role = "assistant"
        calls = value
        value = ""
    else:
        calls = fields.take("tool_calls", "function_call", "tool_call")
    content = _content(role, value, calls, fields)
    if content.results and not (content.text.strip() or content.thought or content.calls):
        return content.results
    only_call_parts = isinstance(value, list) and not calls and not content.text
    message = _message(role, content, has_no_content=value is None or only_call_parts)
    message |= {key: str(fields.take(key)) for key in ("name", "tool_call_id") if key in fields}
    return [*content.results, message | _weight(role, fields, content.trained)]


def _content(role: str, value: object, calls: object, fields: Fields) -> Content:
    """Join a message's content with the reasoning and the calls that stand beside it."""
    reasoning = fields.take(*REASONING_KEYS) or ""
    if not isinstance(reasoning, str):
        raise BadRow(f"its reasoning is {describe(reasoning)}, not a string")
    if value is None:
        value = fields.take("refusal", default="")
        if not (value or calls or reasoning):
            raise BadRow("it has no `content`")
    if role == "tool":
        value = tool_output(value)
    else:
        note_brackets(value, "a message's content")
    content = read_content(value)
    content.thought = reasoning + content.thought
    if calls:
        calls = embedded(calls, "its tool call")
        content.calls += map(read_call, calls if isinstance(calls, list) else [calls])
        content.trained.add(True)
    return content


def _message(role: str, content: Content, has_no_content: bool) -> Message:
    if (content.thought or content.calls) and role != "assistant":
        raise BadRow(f"only an assistant's message can have reasoning or tool calls, and this is the {role}'s")
    message = said(role, content.text)
    if content.thought.strip():
        message["reasoning_content"] = content.thought
    if content.calls:
        message["tool_calls"] = content.calls
        if has_no_content:
            message[NO_CONTENT] = True
    return message


def _weight(role: str, fields: Fields, parts: Set[bool] = frozenset()) -> Message:
    """Return the key that makes an answer context only, if it is. `parts` holds whether each part is to be trained."""
    marks = trained_marks(fields)
    if role != "assistant":
        for key, trained in marks.items():
            if trained:
                text = f"`{key}` marks a {role} message to be trained, and such marks count on answers alone"
                note(text, "To train every message, set `train_on=all`.")
        return {}
    if not all(marks.values()) or parts == {False}:
        return {"weight": 0}
    if len(parts) > 1 or any(map(fields.take, _SPAN_KEYS)):
        raise BadRow(f"only some of its content is marked to be trained. {WHOLE_OR_NOT}")
    return {}
