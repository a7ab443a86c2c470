"""The tokens that tools and environments add to a chat. What the model sampled is never rendered again."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truetune import console
from truetune.data.prompts import PromptRow
from truetune.data.rendering.special_tokens import Guard
from truetune.data.rendering.template import probe_call
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.data.schemas.rows import BadRow, Chat, Dropped, Message
from truetune.errors import InputError, RunError

_ANCHOR, _RESULT = "ProbeCall7", "ProbeResult7"


class ToolTurns:
    def __init__(
        self, encoder: RowEncoder, schemas: list[dict[str, Any]], rows: Sequence[PromptRow], context: int | None
    ) -> None:
        if other := next((row for row in rows if not isinstance(row.question, Chat)), None):
            raise InputError(f"{other.origin}: tools and environments need a chat, and its prompt is text or tokens.")
        self._encoder, self.template, self.schemas = encoder, encoder.template, schemas
        self._guard, self._context = Guard(self.template), context
        self._stops = {*encoder.stop_token_ids, self.template.encoder.tokenizer.eos_token_id}
        if not schemas:
            return
        name = schemas[0]["function"]["name"]
        if _RESULT not in self._after_call([{"role": "tool", "name": name, "content": _RESULT}]):
            raise InputError(
                "tools: the chat template does not show a call, the token that ends it, and then its result. "
                "Use a model that calls tools, or another chat_template."
            )
        if name not in self.template.render(self.template.adapt([said("user", "?")]), schemas, prompt=True):
            console.notice("The chat template does not show the tools, so the prompts must describe them.")

    def with_observation(self, row: PromptRow, text: str) -> PromptRow:
        """What an environment's `reset` returns joins the last message."""
        assert isinstance(row.question, Chat)
        *history, last = row.question.messages
        question = replace(row.question, messages=[*history, last | {"content": last["content"] + text}])
        if is_blank(question):
            raise RunError(
                f"{row.origin} has no prompt, and the environment's reset returned none. "
                "If a column holds it, name that with --columns prompt=NAME."
            )
        if not text:
            return row
        try:
            row = row.asking(question, self._encoder.prompt(question))
            if self._context and len(row.ids) >= self._context:
                raise BadRow(f"its prompt has {len(row.ids):,} tokens, and the model's context is {self._context:,}")
            return row
        except (BadRow, Dropped) as fault:
            raise RunError(f"{row.origin}, with what the environment's reset returned: {fault}.") from None

    def result_ids(self, results: list[Message]) -> list[int]:
        """From after the token that ended the calls, to the start of the next answer."""
        if not (text := self._after_call(results)):
            raise RunError(f"The chat template cannot show the results of {len(results)} tool calls in one turn.")
        return self.template.encoder.encode(text)[1:]

    def _after_call(self, results: list[Message]) -> str:
        """From the stop token on. Special tokens in a result stay text."""
        encoder, names = self.template.encoder, [result["name"] for result in results]
        calls = [probe_call(name, _ANCHOR if at == len(names) else "x") for at, name in enumerate(names, 1)]
        results = [result | {"content": result["content"].encode(errors="replace").decode()} for result in results]
        chat = Chat([said("user", "?"), said("assistant", "") | {"tool_calls": calls}, *results])
        messages = self.template.adapt(self._guard.as_text(chat, set()).messages)
        with suppress(Dropped):
            after = self.template.render(messages, self.schemas, prompt=True).partition(_ANCHOR)[2]
            for marker in encoder.markers.finditer(after):
                if encoder.marker_ids[marker.group()] in self._stops:
                    return after[marker.start() :]
        return ""
