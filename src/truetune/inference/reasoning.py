"""A completion's reasoning, in `<think>` tags or in the marks that its chat template has in their place."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from truetune.data.rendering.template import Template, Tools, probe_call, probe_tool
from truetune.data.rendering.turns import END_THINK, THINK, Turns
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message
from truetune.inference.text import before_any

_THOUGHT = "ProbeThought"
_ANSWER = "ProbeAnswer"
_OPENING_TOKENS = 16


def prompt_end(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """Return enough of a prompt's end to see whether it has opened a reasoning block."""
    return str(tokenizer.decode(list(ids[-_OPENING_TOKENS:])))


class Split(NamedTuple):
    """A completion, divided into its reasoning and its answer."""

    reasoning: str | None  # None where no block was opened
    answer: str
    is_closed: bool = True

    def with_think_tags(self) -> str:
        if self.reasoning is None:
            return self.answer
        if not self.is_closed:
            return THINK + self.reasoning
        return THINK + self.reasoning + END_THINK + self.answer


class ReasoningMarks:
    """What opens and closes reasoning, and what then opens the answer, as gpt-oss's channels do."""

    def __init__(self, template: Template | None) -> None:
        self.opening = ""
        self.closing = ""
        self.answer_opening = ""
        if template is None:
            return
        calling = said("assistant", "") | {"tool_calls": [probe_call("f", _ANSWER)]}
        with suppress(Dropped):
            self._learn(template, said("assistant", _ANSWER), None)
        if not self.opening:  # Gemma 4 prints reasoning beside a call alone
            with suppress(Dropped):
                self._learn(template, calling, [probe_tool("f")])

    def split(self, text: str, prompt_end: str = "", ended: bool = True) -> Split:
        """Divide a completion into its reasoning and the rest.

        A block opens at the completion's start, or at the prompt's end. Anywhere else, a mark is text. Unless the
        completion has ended, an end that could become a mark is held back.
        """
        if self.opening and text.startswith(self.opening):
            return self._block(text.removeprefix(self.opening), self.closing, ended)
        if prompt_end.rstrip().endswith(THINK) or text.lstrip().startswith(THINK):
            is_repeated = text.lstrip().startswith(THINK)
            return self._block(text.partition(THINK)[2] if is_repeated else text, END_THINK, ended)
        if not ended and (self.opening.startswith(text) or THINK.startswith(text.lstrip())):
            return Split(None, "")
        return Split(None, self._answer(text, ended))

    def _block(self, text: str, closing: str, ended: bool) -> Split:
        reasoning, closed, rest = text.partition(closing)
        if not closed:
            return Split(before_any(reasoning, [closing], ended), "", is_closed=False)
        return Split(reasoning, self._answer(rest, ended))

    def _answer(self, text: str, ended: bool) -> str:
        if not ended and self.answer_opening.startswith(text):
            return ""
        return text.removeprefix(self.answer_opening)

    def _learn(self, template: Template, answer: Message, tools: Tools) -> None:
        """Compare what the template prints before an answer, with reasoning and without."""
        plain = _before_answer(template, answer, tools)
        reasoned = _before_answer(template, answer | {"reasoning_content": _THOUGHT}, tools)
        opening, _, between = reasoned.partition(_THOUGHT)
        ends_as_plain = between.endswith(plain)
        closing = between.removesuffix(plain).strip()
        if not opening.strip() or not closing or END_THINK in between or (tools and not ends_as_plain):
            return
        self.opening = opening
        self.closing = closing
        if ends_as_plain and not tools:
            self.answer_opening = plain


def _before_answer(template: Template, answer: Message, tools: Tools) -> str:
    return Turns(template).texts([said("user", "Hello"), answer], tools)[1].partition(_ANSWER)[0]
