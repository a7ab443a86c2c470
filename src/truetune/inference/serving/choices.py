"""One completion of a request, as OpenAI's API gives it: in pieces while it is written, and whole at the end."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from truetune.data.rendering.template import Tools
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.inference.reasoning import split_reasoning
from truetune.inference.serving.batcher import Token
from truetune.inference.text import TextStream, before_any
from truetune.inference.tool_calls import ResponseParser

Json = dict[str, Any]


class TextChoice:
    def __init__(self, index: int, tokenizer: Any, prompt: Sequence[int], stops: list[str], logprobs: bool) -> None:
        self.index, self._tokenizer, self._stops, self._logprobs = index, tokenizer, stops, logprobs
        self._stream, self._written = TextStream(tokenizer, prompt), ""
        self._sent: dict[str, str] = {}
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None

    def add(self, token: Token) -> Json:
        """The piece that this token adds."""
        self.tokens.append(token)
        self._written += self._stream.add([] if token.stops else [token.id], token.last)
        if token.stops or any(stop in self._written for stop in self._stops):
            self.finish_reason = "stop"
        elif token.last:
            self.finish_reason = "length"
        return self._choice(self._piece(before_any(self._written, self._stops, bool(self.finish_reason))), [token])

    def whole(self) -> Json:
        return self._choice({"text": self._sent["text"]}, self.tokens)

    def _piece(self, text: str) -> Json:
        return {"text": self._unsent("text", text)}

    def _unsent(self, field: str, text: str) -> str:
        sent = self._sent.get(field, "")
        self._sent[field] = max(sent, text, key=len)
        return text[len(sent) :]

    def _choice(self, fields: Json, tokens: list[Token]) -> Json:
        scored = [(self._tokenizer.decode([token.id]), token.log_prob) for token in tokens if self._logprobs]
        logprobs = self._scores(scored) if self._logprobs else None
        return {"index": self.index, **fields, "logprobs": logprobs, "finish_reason": self.finish_reason}

    def _scores(self, scored: list[tuple[str, float]]) -> Json:
        return {"tokens": [text for text, _ in scored], "token_logprobs": [score for _, score in scored]}


class ChatChoice(TextChoice):
    """Reasoning and text stream as they come. Tool calls come whole, with the last piece."""

    def __init__(self, *arguments: Any, parser: ResponseParser, tools: Tools, prompt_end: str) -> None:
        super().__init__(*arguments)
        self._parser, self._tools, self._prompt_end = parser, tools, prompt_end
        self._calls: list[Json] = []

    def whole(self) -> Json:
        message: Json = {"role": "assistant"} | {field: text for field, text in self._sent.items() if text}
        message.setdefault("content", None if self._calls else "")
        return self._choice({"message": message | ({"tool_calls": self._calls} if self._calls else {})}, self.tokens)

    def _piece(self, text: str) -> Json:
        ended, thought = bool(self.finish_reason), ""
        text = self._parser.reasoning.as_think(text, ended)
        if text.lstrip().startswith(THINK) or self._prompt_end.rstrip().endswith(THINK):
            thought, text = split_reasoning(text if END_THINK in text else before_any(text, [END_THINK], ended), THINK)
        elif not ended and THINK.startswith(text.lstrip()):
            text = ""
        if self._tools and self._parser.reads_calls:
            self._calls = self._calls_in(text) if ended else []
            if self._calls or not ended:
                text = before_any(text, [self._parser.opening], ended).rstrip()
        delta: Json = {"role": "assistant"} if len(self.tokens) == 1 else {}
        for field, whole in (("reasoning_content", thought), ("content", text)):
            delta |= {field: piece} if (piece := self._unsent(field, whole)) else {}
        if self._calls:
            self.finish_reason = "tool_calls" if self.finish_reason == "stop" else self.finish_reason
            delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(self._calls)]
        return {"delta": delta}

    def _calls_in(self, text: str) -> list[Json]:
        functions = [call["function"] for call in self._parser.parse(text, self._tools).get("tool_calls", ())]
        return [
            {
                "id": uuid.uuid4().hex[:9],  # Mistral's templates take no other length
                "type": "function",
                "function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)},
            }
            for function in functions
        ]

    def _scores(self, scored: list[tuple[str, float]]) -> Json:
        return {"content": [{"token": text, "logprob": x, "bytes": None, "top_logprobs": []} for text, x in scored]}
