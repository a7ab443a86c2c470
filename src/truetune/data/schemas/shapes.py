"""The shapes that a row can have, and how each is read."""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

from truetune.data.schemas.messages import (
    note_brackets,
    read_messages,
    read_system,
    read_transcript,
    said,
    spells_messages,
)
from truetune.data.schemas.parts import FLAGS
from truetune.data.schemas.remarks import COLUMN, Fields, note, unused
from truetune.data.schemas.rows import (
    BadRow,
    Chat,
    Document,
    Formatted,
    Message,
    Pair,
    Row,
    Tokens,
    as_written,
    describe,
)
from truetune.data.schemas.strict_json import embedded
from truetune.data.schemas.tools import read_tools

IGNORED_LABEL = -100
Columns = Mapping[str, Any]
_CUT_SHORT = ("length", "max_tokens")


@dataclass(frozen=True)
class Shape:
    """A kind of row: the parts that it must have, those that it may have, and its reader."""

    title: str
    needs: tuple[str, ...]
    may_use: tuple[str, ...]
    read: Callable[["Shape", Columns], Row]
    rank: int = 0  # a row that fits a higher rank holds the lower one's columns as a by-product

    @property
    def uses(self) -> set[str]:
        return {*self.needs, *self.may_use}


def _text(row: Columns, part: str) -> str:
    value = row.get(part)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return as_written(value)
    raise BadRow(f"`{part}` is {describe(value)}, not a string")


def _side(row: Columns, part: str, role: str) -> list[Message]:
    """A prompt or an answer, given as a string or as messages."""
    value = row[part]
    if isinstance(value, list | dict):
        return read_messages(value, part)
    if type(value) is str and spells_messages(value):
        with suppress(BadRow):
            messages = read_messages(value, part)
            if _fit_their_place(messages, part, role):
                note(f"`{part}` is a list of messages written as a string, and is read as those messages")
                return messages
    return [said(role, _plain_text(row, part))]


def _fit_their_place(messages: list[Message], part: str, role: str) -> bool:
    """A model can be asked about a whole chat, or to write one. Such a string is text."""
    if not messages or messages[-1]["role"] != role:
        return False
    return role != "assistant" or messages[0]["role"] == role or part in ("chosen", "rejected")


def _plain_text(row: Columns, part: str) -> str:
    note_brackets(row[part], f"`{part}`")
    return _text(row, part)


def _history(row: Columns) -> list[Message]:
    history = embedded(row.get("history") or [], "`history`")
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        return read_messages(history, "history")
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise BadRow("`history` must be a list of [prompt, answer] pairs")
    return [said(role, text) for item in history for role, text in zip(("user", "assistant"), item, strict=True)]


def _is_exchange(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _prompt(shape: Shape, row: Columns) -> list[Message]:
    part = shape.needs[0]
    if part == "messages":
        return read_messages(row[part], part)
    if isinstance(row[part], dict) and "messages" in row[part]:
        with Fields(row[part], f"`{part}`") as fields:
            if part == "input" and not row.get("tools"):
                fields.take("tools")  # `_chat` reads them
            return read_messages(fields.take("messages"), f"{part}.messages")
    if part == "prompt" and isinstance(row[part], str) and not isinstance(row[part], Formatted):
        transcript = read_transcript(row[part])
        if transcript:
            if transcript[-1]["content"].strip():
                return transcript
            return transcript[:-1]
    prompt = _side(row, part, "user")
    extras = [_text(row, extra) for extra in ("input", "context") if extra in shape.may_use]
    if prompt and any(extra.strip() for extra in extras):
        pieces = [prompt[-1]["content"], *extras]
        prompt[-1]["content"] = "\n\n".join(piece for piece in pieces if piece.strip())
    return prompt


def _chat(row: Columns, prompt: list[Message], answer: list[Message], train_history: bool = False) -> Chat:
    """Join a prompt and its answer with the row's system text, history, tools and variables."""
    before = _history(row)
    if isinstance(row.get("system"), list | dict):
        system = read_system(row["system"])
    else:
        system = _text(row, "system")
    if system.strip():
        if not prompt or prompt[0]["role"] != "system":
            before.insert(0, said("system", system))
        elif prompt[0]["content"] != system:
            raise BadRow("it has a `system` column and a different system message")
    nested = row.get("input")
    tools = read_tools(row.get("tools") or (nested.get("tools") if isinstance(nested, dict) else None))
    start = 0 if train_history else len(before) + len(prompt)
    one_string = len(before) + len(prompt) == 1 and not any(isinstance(row.get(part), list) for part in PROMPTS)
    plain_answer = len(answer) == 1 and answer[0].keys() == {"role", "content"}
    return Chat(
        [*before, *prompt, *answer], start, tools, bare_prompt=one_string and plain_answer, variables=_variables(row)
    )


def _variables(row: Columns) -> str | None:
    given = embedded(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(given, dict):
        raise BadRow(f"`chat_template_kwargs` is {describe(given)}, not an object")
    if not given:
        return None
    return json.dumps(given, default=str)


def _labelled(row: Columns, chat: Chat, start: int) -> Chat:
    if "label" not in row:
        return chat
    # A class's name comes before its number, which is 0 for the first of ["true", "false"].
    label = FLAGS.get(as_written(row["label"]).strip().lower(), FLAGS.get(str(row["label"])))
    if label is None:
        raise BadRow(
            f"`label` is {as_written(row['label'])!r:.40}, not true or false",
            "If it does not say whether the answer is desirable, hide it with `columns=label=`.",
        )
    return replace(chat, desirable=label, start=start)


def _read_chat(shape: Shape, row: Columns) -> Row:
    chat = _chat(row, _prompt(shape, row), [], train_history=True)
    answers = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
    chat = _with_ending(row, _with_reasoning(row, replace(chat, whole="label" not in row)))
    return _labelled(row, chat, max(answers, default=0))


def _with_ending(row: Columns, chat: Chat) -> Chat:
    """`finished` is as `truetune generate` writes it, or the reason for stopping that a server gave."""
    if "finished" not in row:
        return chat
    value = str(row["finished"]).strip().lower()
    if FLAGS.get(value) is not False and value not in _CUT_SHORT:
        return chat
    note(
        "the answer is marked as cut short, so no end token is trained after it",
        "If the column means something else, hide it with `columns=finished=`.",
    )
    return replace(chat, finished=False)


def _with_reasoning(row: Columns, chat: Chat) -> Chat:
    """A `reasoning` column belongs to the last answer, unless that has reasoning of its own."""
    reasoning = row.get("reasoning")
    if not reasoning or not chat.messages:
        return chat
    *before, last = chat.messages
    has_own = "reasoning_content" in last or "</think>" in last["content"]
    if not isinstance(reasoning, str) or has_own or last["role"] != "assistant" or not last["content"].strip():
        unused(COLUMN, ["reasoning"])
        return chat
    if not reasoning.strip():
        return chat
    return replace(chat, messages=[*before, last | {"reasoning_content": reasoning}], column_reasoning=True)


def _read_instruction(shape: Shape, row: Columns) -> Row:
    prompt = _prompt(shape, row)
    answer = _side(row, shape.needs[1], "assistant")
    chat = _chat(row, prompt, answer, train_history=len(prompt) == 1)
    chat = _with_ending(row, _with_reasoning(row, chat))
    return _labelled(row, chat, len(chat.messages) - len(answer))


def is_label(value: object) -> bool:
    """Return whether a cell can name a class. A fraction is a score."""
    return isinstance(value, str | int) or (isinstance(value, float) and value.is_integer())


def label_text(value: object) -> str:
    """Return a label as it is trained: a class by its name, and a truth value as JSON spells it."""
    if isinstance(value, bool):
        return json.dumps(value)
    if not is_label(value):
        raise BadRow(f"`label` is {value!r:.40}, and a label is one text or whole number")
    return as_written(value).strip()


def _read_label(shape: Shape, row: Columns) -> Row:
    prompt = _prompt(shape, row)
    if prompt and prompt[-1]["role"] == "assistant":
        raise BadRow(f"its `{shape.needs[0]}` ends with the assistant's message, so `label` cannot answer it")
    return _chat(row, prompt, [said("assistant", label_text(row["label"]))])


def with_answer_as_label(chat: Chat) -> Chat:
    """Take a chat's last answer for its label. All before that is context."""
    last = chat.messages[-1] if chat.messages else said("user", "")
    if last["role"] != "assistant":
        raise BadRow("it has no label", "Name its column with `columns=label=NAME`.")
    if last.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRow("its answer has reasoning or tool calls, so it is no label", "Set `objective=sft`.")
    label = last["content"].strip()
    messages = [*chat.messages[:-1], last | {"content": label}]
    return replace(chat, messages=messages, start=len(messages) - 1, whole=False, desirable=None, label=label)


def _read_pair(shape: Shape, row: Columns) -> Row:
    sides = [_side(row, part, "assistant") for part in ("chosen", "rejected")]
    prompt = _prompt(shape, row) if len(shape.needs) == 3 else []
    if all(isinstance(row[part], str) for part in ("chosen", "rejected")):
        transcripts = [read_transcript(row[part]) or [] for part in ("chosen", "rejected")]
        if all(transcripts):
            sides = transcripts
        elif not prompt and len(sides[0]) == 1:
            note("there is no prompt, so the words that `chosen` and `rejected` begin with are taken for it")
            prompt, sides = _split_shared_text(row["chosen"], row["rejected"])
    if not prompt or all(side and side[0]["role"] in ("system", "developer", "user") for side in sides):
        prompt, sides = _split_shared_messages(prompt, *sides)
    chosen, rejected = (_chat(row, prompt, side) for side in sides)
    return Pair(chosen, rejected, _margin(row))


def _margin(row: Columns) -> float:
    with suppress(TypeError, ValueError):
        margin = float(row.get("margin") or 0)
        if math.isfinite(margin):
            return margin
    raise BadRow(f"`margin` is {row['margin']!r:.40}, not a number")


def _split_shared_text(chosen: str, rejected: str) -> tuple[list[Message], list[list[Message]]]:
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    cut = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
    if not cut:
        raise BadRow(
            "it has no prompt, and `chosen` and `rejected` do not begin alike", "Name one with `columns=prompt=NAME`."
        )
    return [said("user", shared[:cut])], [[said("assistant", text[cut:])] for text in (chosen, rejected)]


def _split_shared_messages(
    given: list[Message], chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[list[Message]]]:
    """Both sides hold the whole chat: the prompt is what they share."""
    cut = 0
    while cut < min(len(chosen), len(rejected)) - 1 and chosen[cut] == rejected[cut]:
        cut += 1
    if not cut or chosen[cut]["role"] != "assistant" or rejected[cut]["role"] != "assistant":
        raise BadRow("`chosen` and `rejected` must share a prompt, and part at an assistant's message")
    prompt = chosen[:cut]
    missing = [message for message in given if not any(message["content"].strip() in m["content"] for m in chosen)]
    if any(message["role"] != "system" for message in missing):
        raise BadRow(
            "its prompt differs from the one inside `chosen` and `rejected`", "Hide it with `columns=prompt=`."
        )
    return [*missing, *prompt], [chosen[cut:], rejected[cut:]]


def _whole_numbers(row: Columns, part: str, length: int | None = None) -> list[int]:
    values = embedded(row[part], f"`{part}`")
    if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
        raise BadRow(f"`{part}` must be a list of whole numbers")
    if length is not None and len(values) != length:
        raise BadRow(f"it has {length:,} `input_ids` but {len(values):,} `{part}`")
    return values


def _read_tokens(shape: Shape, row: Columns) -> Row:
    ids = _whole_numbers(row, "input_ids")
    given = {part: _whole_numbers(row, part, len(ids)) for part in shape.may_use if part in row}
    if "attention_mask" in given:
        mask = given.pop("attention_mask")
        if not set(mask) <= {0, 1}:
            raise BadRow("`attention_mask` holds other values than 0 and 1")
        ids = list(compress(ids, mask))
        given = {part: list(compress(values, mask)) for part, values in given.items()}
    labels = given.get("labels")
    if labels:
        if any(label not in (token, IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
            raise BadRow(f"each of `labels` must be {IGNORED_LABEL} or the input id at its place. Do not shift them")
        given["labels"] = [label != IGNORED_LABEL for label in labels]
    if not given:
        return Tokens(ids, None)
    return Tokens(ids, [all(marks) for marks in zip(*given.values(), strict=True)])


def token_columns(row: Columns, others: Columns) -> dict[str, list[float]]:
    """Return the columns of a token row that hold a number for each token, without its padding."""
    ids = _whole_numbers(row, "input_ids")
    if "attention_mask" in row:
        real = _whole_numbers(row, "attention_mask")
    else:
        real = [1] * len(ids)
    return {
        name: list(compress(values, real))
        for name, values in ({"input_ids": ids} | dict(others)).items()
        if isinstance(values, list) and len(values) == len(ids) and all(isinstance(x, int | float) for x in values)
    }


_AROUND = ("system", "tools", "chat_template_kwargs")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "messages", "input")
_ANSWERS = {
    "prompt": ("completion", "response", "answer", "output"),
    "instruction": ("output", "response", "content", "answer", "completion"),
    "question": ("answer", "response"),
    "query": ("response", "answer"),
    "problem": ("solution",),
    "input": ("output",),
    "messages": ("completion",),
}
ANSWERS = {answer for answers in _ANSWERS.values() for answer in answers}
_TITLES = {("instruction", "output"): "Alpaca", ("instruction", "response"): "Dolly"}


def _context_of(prompt: str) -> tuple[str, ...]:
    extras = () if prompt in ("input", "messages") else ("input", "context")
    return (*_AROUND, "history", *extras)


TEXT = Shape("text", ("text",), (), lambda _, row: Document(_plain_text(row, "text")))
SHAPES = (
    Shape("chat", ("messages",), (*_AROUND, "label", "reasoning", "finished"), _read_chat),
    *(
        Shape(
            _TITLES.get((prompt, answer), "prompt and answer"),
            (prompt, answer),
            (*_context_of(prompt), "label", "reasoning", "finished"),
            _read_instruction,
        )
        for prompt, answers in _ANSWERS.items()
        for answer in answers
    ),
    *(
        Shape("preference pairs", (part, "chosen", "rejected"), (*_context_of(part), "margin"), _read_pair, 2)
        for part in PROMPTS
    ),
    Shape("preference pairs", ("chosen", "rejected"), (*_AROUND, "margin"), _read_pair, 1),
    TEXT,
    Shape(
        "tokens", ("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks"), _read_tokens, 3
    ),
)
# Only an objective with labels reads these. To any other, a `label` says whether an answer is desirable.
LABEL_SHAPES = tuple(
    Shape("texts with labels", (part, "label"), _context_of(part) if part in PROMPTS else _AROUND, _read_label, 1)
    for part in ("text", *PROMPTS)
)
PARTS = sorted({part for shape in SHAPES for part in shape.uses})
