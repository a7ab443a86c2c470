"""The tokens that tools and environments add to a chat. What the model sampled is never rendered again."""

from collections.abc import Sequence
from dataclasses import replace

from truetune.data.prompts import PromptRow
from truetune.data.rendering.special_tokens import Guard
from truetune.data.rendering.template import probe_call
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.data.schemas.rows import BadRow, Chat, Dropped, Message
from truetune.errors import InputError, RunError
from truetune.notices import notice
from truetune.rl.rewards.tools import Schemas

MOST_CHARACTERS_A_TOKEN = 32  # on average over a text; prose has 4
_ANCHOR = "ProbeCall7"
_RESULT = "ProbeResult7"


class ToolTurns:
    """Renders what comes between two sampled turns."""

    def __init__(self, encoder: RowEncoder, schemas: Schemas, rows: Sequence[PromptRow], context: int | None) -> None:
        for row in rows:
            if not isinstance(row.question, Chat):
                raise InputError(f"{row.origin}: tools and environments need a chat, and its prompt is text or tokens.")
        self._encoder = encoder
        self._template = encoder.template
        self._schemas = schemas
        self._guard = Guard(self._template)
        self._context = context
        self._stops = {*encoder.stop_token_ids, encoder.tokenizer.eos_token_id}
        if schemas:
            self._check_template(schemas[0]["function"]["name"])

    def with_observation(self, row: PromptRow, text: str) -> PromptRow:
        """Return the row with what an environment's `reset` gave at the end of its last message."""
        assert isinstance(row.question, Chat)
        *history, last = row.question.messages
        question = replace(row.question, messages=[*history, last | {"content": last["content"] + text}])
        if is_blank(question):
            raise RunError(
                f"{row.origin} has no prompt, and the environment's reset returned none.",
                remedy="If a column holds it, name that with `columns=prompt=NAME`.",
            )
        if not text:
            return row
        try:
            if self._context and len(text) > MOST_CHARACTERS_A_TOKEN * self._context:
                raise BadRow(f"it has {len(text):,} characters, and the model's context is {self._context:,} tokens")
            row = row.asking(question, self._encoder.prompt(question))
            if self._context and len(row.ids) >= self._context:
                raise BadRow(f"its prompt has {len(row.ids):,} tokens, and the model's context is {self._context:,}")
        except (BadRow, Dropped) as error:
            raise RunError(f"{row.origin}, with what the environment's reset returned: {error}.") from None
        return row

    def result_ids(self, results: list[Message], room: int) -> list[int] | None:
        """Return the tokens from after the one that ended the calls to the next answer. None if they fill `room`."""
        if sum(len(result["content"]) for result in results) > MOST_CHARACTERS_A_TOKEN * room:
            return None  # to tokenize takes hundreds of bytes a character
        text = self._after_call(results)
        if not text:
            raise RunError(f"The chat template cannot show the results of {len(results)} tool calls in one turn.")
        ids = self._encoder.text.encode(text)[1:]
        return ids if len(ids) < room else None

    def _check_template(self, name: str) -> None:
        if _RESULT not in self._after_call([{"role": "tool", "name": name, "content": _RESULT}]):
            raise InputError(
                "tools: the chat template does not show a call, the token that ends it, and then its result.",
                remedy="Use a model that calls tools, or another `chat_template`.",
            )
        if name not in self._template.render(self._template.adapt([said("user", "?")]), self._schemas, prompt=True):
            notice("tools_not_shown", "The chat template does not show the tools, so the prompts must describe them.")

    def _after_call(self, results: list[Message]) -> str:
        """Return the template's text from the calls' stop token on. Special tokens in a result stay text."""
        calls = [probe_call(result["name"], "x") for result in results[:-1]]
        calls.append(probe_call(results[-1]["name"], _ANCHOR))
        results = [result | {"content": result["content"].encode(errors="replace").decode()} for result in results]
        chat = Chat([said("user", "?"), said("assistant", "") | {"tool_calls": calls}, *results])
        messages = self._template.adapt(self._guard.as_text(chat, set()).messages)
        try:
            after = self._template.render(messages, self._schemas, prompt=True).partition(_ANCHOR)[2]
        except Dropped:
            return ""
        for marker in self._encoder.text.markers.finditer(after):
            if self._encoder.text.marker_ids[marker.group()] in self._stops:
                return after[marker.start() :]
        return ""
