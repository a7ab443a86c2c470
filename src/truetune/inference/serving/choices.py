"""One completion of a request, as OpenAI's API gives it: in pieces while it is written, and whole at the end."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from truetune.data.rendering.template import Tools
from truetune.inference.serving.batcher import Token
from truetune.inference.text import TextStream, before_any
from truetune.inference.tool_calls import Call, ResponseParser

Json = dict[str, Any]


class TextChoice:
    """A choice of /v1/completions."""

    def __init__(
        self, index: int, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], stops: list[str], logprobs: bool
    ) -> None:
        self.index = index
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._stops = stops
        self._gives_logprobs = logprobs
        self._stream = TextStream(tokenizer, prompt)
        self._written = ""
        self._sent: dict[str, str] = {}  # by field

    def add(self, token: Token) -> Json:
        """Return the piece that this token adds."""
        self.tokens.append(token)
        self._written += self._stream.add([] if token.stops else [token.id], token.last)
        if token.stops or any(stop in self._written for stop in self._stops):
            self.finish_reason = "stop"
        elif token.last:
            self.finish_reason = "length"
        text = before_any(self._written, self._stops, ended=self.finish_reason is not None)
        return self._choice(self._piece(text), [token])

    def whole(self) -> Json:
        return self._choice({"text": self._sent["text"]}, self.tokens)

    def _piece(self, text: str) -> Json:
        return {"text": self._unsent("text", text)}

    def _unsent(self, field: str, text: str) -> str:
        sent = self._sent.get(field, "")
        self._sent[field] = max(sent, text, key=len)
        return text[len(sent) :]

    def _choice(self, fields: Json, tokens: list[Token]) -> Json:
        logprobs = None
        if self._gives_logprobs:
            logprobs = self._logprobs([(self._tokenizer.decode([token.id]), token.log_prob) for token in tokens])
        return {"index": self.index, **fields, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _logprobs(self, scored: list[tuple[str, float]]) -> Json:
        return {"tokens": [text for text, _ in scored], "token_logprobs": [score for _, score in scored]}


class ChatChoice(TextChoice):
    """A choice of a chat. Reasoning and text stream as they come. Tool calls come whole, with the last piece."""

    def __init__(
        self,
        index: int,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        stops: list[str],
        logprobs: bool,
        *,
        parser: ResponseParser,
        tools: Tools,
        prompt_end: str,
    ) -> None:
        super().__init__(index, tokenizer, prompt, stops, logprobs)
        self._parser = parser
        self._tools = tools
        self._prompt_end = prompt_end
        self._calls: list[Json] = []

    def whole(self) -> Json:
        message: Json = {"role": "assistant"} | {field: text for field, text in self._sent.items() if text}
        if self._calls:
            message.setdefault("content", None)
            message["tool_calls"] = self._calls
        message.setdefault("content", "")
        return self._choice({"message": message}, self.tokens)

    def _piece(self, text: str) -> Json:
        ended = self.finish_reason is not None
        split = self._parser.reasoning.split(text, self._prompt_end, ended)
        content = split.answer if split.reasoning is None else split.answer.lstrip()
        if self._tools and self._parser.reads_calls:
            content = self._without_calls(content, ended)
        delta: Json = {}
        if len(self.tokens) == 1:
            delta["role"] = "assistant"
        for field, whole in (("reasoning_content", (split.reasoning or "").strip()), ("content", content)):
            piece = self._unsent(field, whole)
            if piece:
                delta[field] = piece
        if self._calls:
            delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(self._calls)]
            if self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        return {"delta": delta}

    def _without_calls(self, answer: str, ended: bool) -> str:
        """Return the content that can be sent. All from the first call on waits for the end."""
        if not ended:
            return before_any(answer, [self._parser.opening], ended).rstrip()
        content, calls = self._parser.split_calls(answer, self._tools)
        self._calls = [_tool_call(call) for call in calls]
        return content

    def _logprobs(self, scored: list[tuple[str, float]]) -> Json:
        entries: list[Json] = [
            {"token": text, "logprob": score, "bytes": None, "top_logprobs": []} for text, score in scored
        ]
        return {"content": entries}


def _tool_call(call: Call) -> Json:
    return {
        "id": uuid.uuid4().hex[:9],  # Mistral's templates take no other length
        "type": "function",
        "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
    }
