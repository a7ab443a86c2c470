"""A completion's reasoning, in `<think>` tags or in the marks that its chat template has in their place."""

from contextlib import suppress

from truetune.data.rendering.template import Template, probe_call, probe_tool
from truetune.data.rendering.turns import END_THINK, THINK, Turns
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped
from truetune.inference.text import before_any

_THOUGHT, _ANSWER = "ProbeThought", "ProbeAnswer"


def split_reasoning(text: str, prompt: str = "") -> tuple[str, str]:
    """The reasoning and the rest. A prompt can have opened the block, and a completion can end within it."""
    if END_THINK not in text and not text.lstrip().startswith(THINK) and not prompt.rstrip().endswith(THINK):
        return "", text
    thought, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return thought.strip(), rest.lstrip()


class ReasoningMarks:
    """What opens and closes reasoning, and what then opens the answer, as gpt-oss's channels do."""

    def __init__(self, template: Template) -> None:
        self._opening = self._closing = self._final = ""
        call = {"tool_calls": [probe_call("f", _ANSWER)]}  # Gemma 4 prints reasoning beside a call alone
        for answer, tools in ((said("assistant", _ANSWER), None), (said("assistant", "") | call, [probe_tool("f")])):
            with suppress(Dropped):
                plain, reasoned = (
                    Turns(template).texts([said("user", "Hello"), answer | more], tools)[1].partition(_ANSWER)[0]
                    for more in ({}, {"reasoning_content": _THOUGHT})
                )
                opening, _, between = reasoned.partition(_THOUGHT)
                shared, closing = between.endswith(plain), between.removesuffix(plain).strip()
                if opening.strip() and closing and END_THINK not in between and (shared or not tools):
                    self._opening, self._closing, self._final = opening, closing, plain * (shared and not tools)
                    return

    def as_think(self, text: str, ended: bool = True) -> str:
        """The same with `<think>` tags. Unless it has ended, an end that could become a mark waits."""
        if not self._opening:
            return text
        if not text.startswith(self._opening):
            return "" if not ended and self._opening.startswith(text) else self._answer(text, ended)
        thought, closed, rest = text.removeprefix(self._opening).partition(self._closing)
        if not closed:
            return THINK + before_any(thought, [self._closing], ended)
        return THINK + thought + END_THINK + self._answer(rest, ended)

    def _answer(self, text: str, ended: bool) -> str:
        return "" if not ended and self._final.startswith(text) else text.removeprefix(self._final)
