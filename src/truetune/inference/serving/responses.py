"""OpenAI's Responses API, which its Agents SDK speaks by default, as a translation to and from a chat."""

import json
import uuid
from collections.abc import Iterator

from truetune.endpoint import Json
from truetune.errors import InputError

_TEXT_PARTS = ("input_text", "output_text")
# Fields that a chat lacks, with the values that ask for nothing.
_NEUTRAL = {"include": [], "truncation": "disabled", "background": False, "text": {}, "reasoning": {}}


def chat_body(body: object) -> Json:
    """Return the body of the chat that a request stands for. What is not translated is left for the chat to refuse."""
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    given = {name: value for name, value in body.items() if value not in (None, _NEUTRAL.get(name))}
    if given.keys() & {"previous_response_id", "conversation"}:
        raise InputError("No response is stored here. Send the whole conversation as input.")
    try:
        return _translated(given)
    except KeyError as error:
        raise InputError(f"A part of this request lacks {error}.") from None
    except (TypeError, AttributeError):
        raise InputError("input, tools, text or reasoning does not have the form of the Responses API.") from None


def _translated(chat: Json) -> Json:
    chat.pop("stream", None)
    chat["messages"] = _messages(chat.pop("input"))
    if "instructions" in chat:
        chat["messages"].insert(0, {"role": "system", "content": chat.pop("instructions")})
    chat["max_completion_tokens"] = chat.pop("max_output_tokens", None)
    reasoning = chat.pop("reasoning", {})
    chat["reasoning_effort"] = reasoning.get("effort")
    chat |= _untranslated("reasoning", reasoning, ("effort",))
    chat["tools"] = [_function(tool) for tool in chat.get("tools", ())]
    if isinstance(chat.get("tool_choice"), dict):
        chat["tool_choice"] = _function(chat["tool_choice"])
    text = chat.pop("text", {})
    chat |= _untranslated("text", text, ("verbosity", "format"))
    chat["verbosity"] = text.get("verbosity")
    chat["response_format"] = text.get("format")
    if text.get("format", {}).get("type") == "json_schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": _less_type(text["format"])}
    return chat


def _untranslated(name: str, options: Json, translated: tuple[str, ...]) -> Json:
    """Return the other options by their whole names. `auto` leaves the choice to the server, so it asks for nothing."""
    return {f"{name}.{key}": value for key, value in options.items() if key not in translated and value != "auto"}


def _function(tool: Json) -> Json:
    if tool["type"] != "function":
        raise InputError(f"Only functions can be tools here, and not {tool['type']!r:.40}.")
    return {"type": "function", "function": _less_type(tool)}


def _less_type(given: Json) -> Json:
    return {name: value for name, value in given.items() if name != "type" and value is not None}


def _messages(items: str | list[Json]) -> list[Json]:
    """An assistant's reasoning, text and calls are items in a row, and make one message."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"])})
        elif kind == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            _open_answer(messages).setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            reasoning = "".join(part["text"] for part in item.get("content") or ())
            messages.append({"role": "assistant", "content": None, "reasoning_content": reasoning})
        elif kind != "message":
            raise InputError(f"input: an item of type {kind!r:.40} cannot be read.")
        elif item["role"] == "assistant" and messages and messages[-1]["content"] is None:
            messages[-1]["content"] = _content(item["content"])
        else:
            messages.append({"role": item["role"], "content": _content(item["content"])})
    return messages


def _open_answer(messages: list[Json]) -> Json:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    return messages[-1]


def _content(given: str | list[Json]) -> str | list[Json]:
    if isinstance(given, str):
        return given
    parts: list[Json] = []
    for part in given:
        if part["type"] in _TEXT_PARTS:
            parts.append({"type": "text", "text": part["text"]})
        elif part["type"] == "input_image":
            image = {"url": part["image_url"], "detail": part.get("detail") or "auto"}
            parts.append({"type": "image_url", "image_url": image})
        else:
            raise InputError(f"input: a part of type {part['type']!r:.40} cannot be read.")
    return parts


def response_of(answer: Json, request: Json) -> Json:
    """Return a chat's whole answer as the response to `request`."""
    choice = answer["choices"][0]
    is_cut = choice["finish_reason"] == "length"
    status = "incomplete" if is_cut else "completed"
    usage = answer["usage"]
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": answer["created"],
        "model": answer["model"],
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": _output(choice["message"], status),
        "tools": request.get("tools") or [],
        "tool_choice": request.get("tool_choice") or "auto",
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


def _output(message: Json, status: str) -> list[Json]:
    items: list[Json] = []
    if message.get("reasoning_content"):
        thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
        items.append({"type": "reasoning", "summary": [], "content": [thought]})
    if message["content"] is not None:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        items.append({"type": "message", "role": "assistant", "content": [text]})
    for call in message.get("tool_calls", ()):
        items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return [item | {"id": f"item_{uuid.uuid4().hex}", "status": status} for item in items]


def event_stream(response: Json) -> str:
    """Return a whole response as the events of a stream, in which each item comes in one piece."""
    lines = []
    for number, (kind, fields) in enumerate(_events(response)):
        event = {"type": f"response.{kind}", "sequence_number": number, **fields}
        lines.append(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n")
    return "".join(lines)


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            (part,) = item["content"]
            place["content_index"] = 0
            yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        else:
            yield "output_item.added", {"output_index": index, "item": item}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}
