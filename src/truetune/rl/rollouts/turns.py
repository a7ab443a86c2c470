"""A sampled turn's tokens, as the message and the text that rewards read."""

from functools import cached_property
from typing import NamedTuple

from truetune.data.prompts import PromptRow
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Chat, Message
from truetune.errors import InputError
from truetune.inference.reasoning import ReasoningMarks, prompt_end
from truetune.inference.sampling import Completion
from truetune.inference.tool_calls import ResponseParser

_NAMED_TOKENS = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


class Turn(NamedTuple):
    """One turn that the model wrote."""

    message: Message
    for_built_ins: str  # with its reasoning in `<think>` tags, whatever marks the template has


class TurnReader:
    """Decodes sampled turns, and finds their tool calls."""

    def __init__(self, encoder: RowEncoder, has_tools: bool) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._parser = ResponseParser(encoder.template) if has_tools else None
        if self._parser and not self._parser.reads_calls:
            raise InputError(
                "tools: the chat template writes calls in no form that truetune can read, so none would be run.",
                remedy="Use a model that calls tools, or another `chat_template`.",
            )

    def read(self, row: PromptRow, earlier_ids: list[int], completion: Completion) -> Turn:
        """Return the turn that follows `earlier_ids`."""
        before = prompt_end(self._tokenizer, earlier_ids)
        written = self._tokenizer.decode(completion.text_ids)
        if self._parser:
            message = self._parser.parse(written, row.tools, before)
        else:
            visible = [token for token in completion.text_ids if token not in self._hidden_ids]
            message = said("assistant", self._tokenizer.decode(visible))
        if "tool_calls" in message:
            return Turn(message, message["content"])
        if before.rstrip().endswith(THINK) and (END_THINK in written or not completion.finished):
            written = before[before.rindex(THINK) :] + written  # the template has opened the block
        if isinstance(row.question, Chat):
            marks = self._chat_marks
        else:
            marks = ReasoningMarks(None)
        split = marks.split(written)
        if split.answer == written:
            return Turn(message, message["content"])
        return Turn(message, split.with_think_tags())

    @cached_property
    def _chat_marks(self) -> ReasoningMarks:
        return ReasoningMarks(self._encoder.template)

    @cached_property
    def _hidden_ids(self) -> set[int]:
        """The special tokens that frame a text or a turn. Others, such as `<answer>`, are part of what is scored."""
        hidden = {getattr(self._tokenizer, f"{name}_token_id", None) for name in _NAMED_TOKENS}
        template = self._encoder.template_if_any()
        text = self._encoder.text
        for marker in template.role_markers & text.special if template else ():
            is_paired = marker.startswith("</") or f"</{marker[1:]}" in text.marker_ids
            if not is_paired:
                hidden.add(text.marker_ids.get(marker))
        return {token for token in hidden if token is not None}
