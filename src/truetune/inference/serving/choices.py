"""One completion of a request, as OpenAI's API gives it: in pieces while it is written, and whole at the end."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from truetune.data.rendering.template import Tools
from truetune.endpoint import Json
from truetune.inference.serving.batcher import Token
from truetune.inference.serving.logprobs import LogProbs, Scored
from truetune.inference.text import TextStream, before_any
from truetune.inference.tool_calls import Call, ResponseParser


@dataclass(frozen=True)
class Showing:
    """What a request wants to see of each of its completions."""

    tokenizer: PreTrainedTokenizerBase
    stops: Sequence[str] = ()
    keeps_stop: bool = False  # the text ends with the stop string that ended it
    hidden_ids: frozenset[int] = frozenset()  # tokens that add no text
    logprobs: LogProbs | None = None
    token_ids: bool = False


class Choice:
    """What the choices of chats and completions share.

    Attributes:
        tokens: Those that count, so none after a stop string.
    """

    def __init__(self, index: int, prompt: Sequence[int], showing: Showing) -> None:
        self.index = index
        self.prompt = prompt
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        self._showing = showing
        self._stream = TextStream(showing.tokenizer, prompt)
        self._written = ""
        self._sent: dict[str, str] = {}  # by field

    def add(self, token: Token) -> Json:
        """Return the piece that this token adds."""
        self.tokens.append(token)
        showing = self._showing
        shows_stop = showing.keeps_stop and token.id not in showing.tokenizer.all_special_ids
        is_hidden = token.id in showing.hidden_ids or (token.stops and not shows_stop)
        self._written += self._stream.add([] if is_hidden else [token.id], token.last)
        if token.last:
            self.finish_reason = "stop" if token.stops else "length"
        return self._choice(self._piece(), [token])

    def whole(self) -> Json:
        """Return the choice of an answer that is not streamed."""
        raise NotImplementedError

    def _piece(self) -> Json:
        raise NotImplementedError

    def _logprobs(self, logprobs: LogProbs, scored: Scored) -> Json:
        raise NotImplementedError

    def _until_stop(self, text: str) -> str:
        """Return what can be sent of `text`. A stop string in it ends the completion."""
        stops = self._showing.stops
        if any(stop in text for stop in stops):
            self.finish_reason = "stop"
        kept = before_any(text, stops, ended=self.finish_reason is not None)
        if self._showing.keeps_stop and self.finish_reason:
            return kept + next((stop for stop in stops if text.startswith(stop, len(kept))), "")
        return kept

    def _unsent(self, field: str, text: str) -> str:
        sent = self._sent.get(field, "")
        self._sent[field] = max(sent, text, key=len)
        return text[len(sent) :]

    def _choice(self, fields: Json, tokens: Sequence[Token], echoed: Scored = ()) -> Json:
        choice = {"index": self.index, **fields, "logprobs": None, "finish_reason": self.finish_reason}
        if self._showing.logprobs:
            scored = [*echoed, *((token.id, token.score) for token in tokens)]
            choice["logprobs"] = self._logprobs(self._showing.logprobs, scored)
        if self._showing.token_ids:
            choice["token_ids"] = [token.id for token in tokens]
        return choice


class TextChoice(Choice):
    """A choice of /v1/completions. `echo` is the prompt's text, where the answer is to begin with it."""

    def __init__(self, index: int, prompt: Sequence[int], showing: Showing, echo: str | None = None) -> None:
        super().__init__(index, prompt, showing)
        self._echo = echo
        self._echoed: Scored = ()
        self._offset = 0  # of the next token that is given, in characters

    def open(self, scored: Scored) -> Json | None:
        """Take the prompt's scores, and return the piece that comes before any token's, if there is one."""
        if self._echo is None:
            return None
        self._echoed = scored
        return self._choice({"text": self._echo}, [], scored)

    def whole(self) -> Json:
        self._offset = 0
        return self._choice({"text": (self._echo or "") + self._sent.get("text", "")}, self.tokens, self._echoed)

    def _piece(self) -> Json:
        return {"text": self._unsent("text", self._until_stop(self._written))}

    def _logprobs(self, logprobs: LogProbs, scored: Scored) -> Json:
        start = self._offset
        self._offset += logprobs.length(scored)
        return logprobs.of_text(scored, start)

    def _choice(self, fields: Json, tokens: Sequence[Token], echoed: Scored = ()) -> Json:
        choice = super()._choice(fields, tokens, echoed)
        is_first = len(tokens) == len(self.tokens)
        if self._showing.token_ids and is_first:
            choice["prompt_token_ids"] = list(self.prompt)
        return choice


@dataclass(frozen=True)
class ChatReading:
    """How a chat's completions are read as messages."""

    parser: ResponseParser
    tools: Tools = None
    prompt_end: str = ""  # before `begun`
    begun: str = ""  # the start of the answer, where the request gave it
    echoes: bool = False  # whether that start is sent back


class ChatChoice(Choice):
    """A choice of a chat. Reasoning and text stream as they come. Tool calls come whole, with the last piece.

    Stop strings apply to the answer, and not to the reasoning before it.
    """

    def __init__(self, index: int, prompt: Sequence[int], showing: Showing, reading: ChatReading) -> None:
        super().__init__(index, prompt, showing)
        self._reading = reading
        self._calls: list[Json] = []
        self._begun = {"reasoning_content": "", "content": ""}
        if reading.begun:
            self._begun = self._parts(ended=True)
        if not reading.echoes:
            self._sent = dict(self._begun)

    def whole(self) -> Json:
        message: Json = {"role": "assistant"}
        for field, text in self._sent.items():
            if self._reading.echoes:
                new = text
            else:
                new = text[len(self._begun[field]) :]
            if new:
                message[field] = new
        if self._calls:
            message.setdefault("content", None)
            message["tool_calls"] = self._calls
        message.setdefault("content", "")
        return self._choice({"message": message}, self.tokens)

    def _parts(self, ended: bool) -> dict[str, str]:
        reading = self._reading
        split = reading.parser.reasoning.split(reading.begun + self._written, reading.prompt_end, ended)
        if split.reasoning is None:
            content = split.answer
        else:
            content = split.answer.lstrip()
        return {"reasoning_content": (split.reasoning or "").strip(), "content": content}

    def _piece(self) -> Json:
        parts = self._parts(ended=self.finish_reason is not None)
        begun = len(self._begun["content"])
        parts["content"] = parts["content"][:begun] + self._until_stop(parts["content"][begun:])
        if self._reading.tools and self._reading.parser.reads_calls:
            parts["content"] = self._without_calls(parts["content"])
        delta: Json = {}
        if len(self.tokens) == 1:
            delta["role"] = "assistant"
        for field, whole in parts.items():
            piece = self._unsent(field, whole)
            if piece:
                delta[field] = piece
        if self._calls:
            delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(self._calls)]
            if self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        return {"delta": delta}

    def _without_calls(self, answer: str) -> str:
        """Return the content that can be sent. All from the first call on waits for the end."""
        parser = self._reading.parser
        if self.finish_reason is None:
            return before_any(answer, [parser.opening], ended=False).rstrip()
        content, calls = parser.split_calls(answer, self._reading.tools)
        self._calls = [_tool_call(call) for call in calls]
        return content

    def _logprobs(self, logprobs: LogProbs, scored: Scored) -> Json:
        return logprobs.of_chat(scored)


def _tool_call(call: Call) -> Json:
    return {
        "id": uuid.uuid4().hex[:9],  # Mistral's templates take no other length
        "type": "function",
        "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
    }
