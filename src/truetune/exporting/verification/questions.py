"""The prompts that an endpoint is sent: a few of the run's own, with and without tools."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from truetune.config import RunConfig
from truetune.config.values import convert
from truetune.data.prompt_rows import read_prompts
from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import NO_CONTENT, said, system_text, with_system
from truetune.data.schemas.rows import Chat, Message, RowError
from truetune.endpoint import Json
from truetune.errors import InputError, TruetuneError
from truetune.exporting.rows import find_probe
from truetune.model.spec import ModelSpec
from truetune.notices import notice
from truetune.runs.folder import run_behind

_ROWS_READ = 256
_LONGEST_PROMPT = 2048
_START_OF_A_TEXT = 32  # tokens
_FIXED_QUESTIONS = ("Why does the tide come in twice a day?", "Name three colours.", "What is 12 times 7?")


@dataclass(frozen=True)
class Question:
    """A prompt, with the tokens that the run gives it.

    Attributes:
        origin: The row that it is from.
        asked: A chat, with the run's system prompt in it, or a text to continue.
    """

    origin: str
    asked: Chat | str
    ids: list[int]

    @property
    def tools(self) -> list[Json] | None:
        return self.asked.tools if isinstance(self.asked, Chat) else None

    def has_system(self, prompt: str | None) -> bool:
        return isinstance(self.asked, Chat) and system_text(self.asked) == prompt

    def body(self, leaving_out: str | None = None) -> Json:
        """Return the fields of a request. A system message that says `leaving_out` is left to the endpoint."""
        if isinstance(self.asked, str):
            return {"prompt": self.asked}
        if self.has_system(leaving_out):
            messages = self.asked.messages[1:]
        else:
            messages = self.asked.messages
        body: Json = {"messages": [_as_sent(message) for message in messages]}
        if self.asked.tools:
            body["tools"] = self.asked.tools
        if self.asked.variables:
            body["chat_template_kwargs"] = json.loads(self.asked.variables)
        return body


@dataclass(frozen=True)
class Questions:
    """Prompts without tools, and prompts with them. `source` says where they are from."""

    plain: list[Question]
    with_tools: list[Question]
    source: str

    def __str__(self) -> str:
        return f"{len(self.plain) + len(self.with_tools)} {self.source}"


def choose_questions(spec: ModelSpec, encoder: RowEncoder, data: str | Path | None, most: int) -> Questions:
    """Take up to `most` prompts of each kind: of `data`, or else of the run's held-out rows or its training rows."""
    if not spec.is_chat and not data:
        probe = find_probe(spec)
        starts = [(probe.kind, path.tokens.tolist()) for path, _ in probe.signed_paths()]
        return Questions(_spread(list(_texts(starts, encoder)), most), [], f"beginnings of its {probe.kind}")
    rows, source = _read(spec, data)
    if not spec.is_chat:
        return Questions(_spread(list(_texts([(row.origin, row.ids) for row in rows], encoder)), most), [], source)
    chats = [(row.origin, row.question) for row in rows if isinstance(row.question, Chat) and not row.question.images]
    plain = [(origin, _without_tools(chat)) for origin, chat in chats]
    with_tools = [(origin, part) for origin, chat in chats for part in _around_calls(chat)]
    questions = Questions(_spread(_encoded(plain, encoder), most), _spread(_encoded(with_tools, encoder), most), source)
    if questions.plain:
        return questions
    if data:
        raise InputError(f"{data} has no chat without images that is under {_LONGEST_PROMPT:,} tokens long.")
    text = f"No prompts of {spec.name} can be sent ({source}), so fixed questions are, which show less."
    notice("fixed_questions", text, remedy="Name rows like those that it was trained on, with `data`.")
    system_prompt = spec.prompting.system_prompt
    fixed = [(repr(text), Chat(with_system([said("user", text)], system_prompt))) for text in _FIXED_QUESTIONS]
    return Questions(_encoded(fixed, encoder)[:most], [], "fixed questions")


def _read(spec: ModelSpec, data: str | Path | None) -> tuple[list[PromptRow], str]:
    """Return some rows and what they are, or none and the reason."""
    run = run_behind(spec.name)
    if data:
        given = RunConfig.of(data=convert("data", data), num_train_epochs=0)
        config = run.config().updated(data=given.data.data) if run else given
        return _first_rows(spec, config, evaluation=False), f"prompts of {Path(data).name}"
    if run is None:
        return [], "it is not a run"
    try:
        config = run.config()
        is_held_out = bool(config.data.eval_data)
        rows = _first_rows(spec, config, is_held_out)
    except TruetuneError as error:
        return [], error.notice.text.rstrip(".")
    return rows, f"prompts of its {'held-out rows' if is_held_out else 'data'}"


def _first_rows(spec: ModelSpec, config: RunConfig, evaluation: bool) -> list[PromptRow]:
    # The saved tokenizer has the run's template, and the file that it came from may be gone.
    encoder = RowEncoder.of(config, spec.prompting, spec.vocabulary).with_config(chat_template=None)
    sources = config.data.eval_data if evaluation else config.data.data
    return read_prompts(encoder, sources, evaluation, limit=_ROWS_READ)


def _texts(starts: Sequence[tuple[str, list[int]]], encoder: RowEncoder) -> Iterator[Question]:
    for origin, ids in starts:
        text = encoder.tokenizer.decode(ids[: min(_START_OF_A_TEXT, len(ids) // 2 + 1)], skip_special_tokens=True)
        if text.strip():
            yield Question(origin, text, encoder.text_prompt(text).ids)


def _without_tools(chat: Chat) -> Chat:
    calls = [at for at, message in enumerate(chat.messages) if "tool_calls" in message]
    return replace(chat, messages=chat.messages[: min(calls, default=len(chat.messages))], tools=None)


def _around_calls(chat: Chat) -> Iterator[Chat]:
    """Yield the chat up to its first call, where the model should make one, and whole, with the calls' results."""
    if not chat.tools:
        return
    first = _without_tools(chat).messages
    if len(first) < len(chat.messages):
        yield replace(chat, messages=first)
    yield replace(chat, messages=_with_call_ids(chat.messages))


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """OpenAI's API needs each result to name its call."""
    ids = (f"call{number:05}" for number in count(1))
    unanswered: list[str] = []
    named = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [{"id": next(ids)} | call for call in message["tool_calls"]]}
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0)} | message
        named.append(message)
    return named


def _as_sent(message: Message) -> Message:
    sent = {key: value for key, value in message.items() if key != NO_CONTENT}
    if "reasoning_content" in message:
        sent["reasoning"] = message["reasoning_content"]  # as Ollama and vLLM name it
    if "tool_calls" in message:
        sent["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return sent


def _as_json(arguments: object) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def _encoded(chats: Sequence[tuple[str, Chat]], encoder: RowEncoder) -> list[Question]:
    questions = []
    for origin, chat in chats:
        with suppress(RowError):  # it is too long, or the template takes it only with its tools
            questions.append(Question(origin, _without_unread_variables(chat, encoder), encoder.prompt(chat).ids))
    return [question for question in questions if len(question.ids) <= _LONGEST_PROMPT]


def _without_unread_variables(chat: Chat, encoder: RowEncoder) -> Chat:
    """They change no token, and a server may refuse them."""
    given = json.loads(chat.variables or "{}")
    read = {name: value for name, value in given.items() if name in encoder.template.variable_names}
    return replace(chat, variables=json.dumps(read) if read else None)


def _spread(questions: list[Question], most: int) -> list[Question]:
    """Take different ones from all over, in pairs, since a chat with tools gives two."""
    different = list({tuple(question.ids): question for question in questions}.values())
    stride = max(2 * (len(different) // most), 2)
    return [question for at, question in enumerate(different) if at % stride < 2][:most]
