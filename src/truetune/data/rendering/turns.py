"""For one answer of a chat: the prompt that inference shows, and the text that the model must write after it."""

import re
import secrets
from functools import lru_cache
from typing import NamedTuple

from truetune.data.rendering.template import OTHER_TEMPLATE, Template, Tools, probe_call, probe_tool
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message, Reason

THINK = "<think>"
END_THINK = "</think>"

_ATOM = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|.", re.DOTALL)  # a mark, or one character
_ANCHOR = f"Anchor{secrets.token_hex(8)}"
_PROBE_WORD = re.compile(r"Probe\d+(?:Text|Thought|Value\d+x)|probe_offer")
_REASONING_OFF = Reason(
    "with reasoning that the chat template leaves out or closes before it starts",
    f"turn it on with `chat_template_kwargs` (often enable_thinking=true), {OTHER_TEMPLATE}",
)


class _Outline(NamedTuple):
    """What a message has, without its words."""

    role: str
    has_text: bool
    has_reasoning: bool
    calls: int


def split_reasoning(message: Message) -> Message:
    """Move a leading `<think>` block of an answer to its reasoning field."""
    content = message["content"].lstrip()
    if not content.startswith(THINK) or END_THINK not in content or "reasoning_content" in message:
        return message
    thought, _, rest = content.removeprefix(THINK).partition(END_THINK)
    reasoning = {}
    if thought.strip():
        reasoning = {"reasoning_content": thought.strip("\n")}
    return message | reasoning | {"content": rest.lstrip("\n")}


class Turns:
    """Splits a chat's rendered text into a prompt and an answer."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._losses = lru_cache(4096)(self._find_loss)

    def texts(self, messages: list[Message], tools: Tools, finished: bool = True) -> tuple[str, str]:
        """Return the prompt and the answer for the last of `messages`. An answer that is not `finished` has no end.

        Raises `Dropped` if the template would lose any of the messages.
        """
        prompt, answer = self._texts(messages, tools)
        loss = self._losses(tuple(map(_outline, messages)), bool(tools))
        if loss:
            raise Dropped(*loss)
        content = messages[-1]["content"]
        if not _holds(answer, content):
            if END_THINK in content:
                raise Dropped(*_REASONING_OFF)
            raise Dropped("with an answer that the chat template cuts", OTHER_TEMPLATE)
        return prompt, answer if finished else self._cut_short(prompt, answer, messages[-1])

    def _cut_short(self, prompt: str, answer: str, message: Message) -> str:
        """Take away all that the template has added after the last word."""
        content = message["content"]
        if "tool_calls" in message:
            ending = self.template.call_closing
            last_marker = self.template.encoder.last_cut(ending)
            return answer.removesuffix(ending[last_marker:])
        if "reasoning_content" not in message and END_THINK not in content:
            # The model was still reasoning, and the template has closed the block before its words.
            if prompt.rstrip().endswith(THINK):
                return content.removeprefix(THINK)
            if content.startswith(THINK) and not prompt.rstrip().endswith(END_THINK):
                return content
        words = (content.strip() or message.get("reasoning_content", "")).split()
        answer = answer.removesuffix(self.template.closing)
        end = answer.rfind(words[-1]) + len(words[-1])
        if answer[end:].strip():
            return answer[:end]
        return answer

    def _texts(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        template = self.template
        last = messages[-1]
        adapted = template.adapt(messages)
        prompt = template.render(adapted[:-1], tools, prompt=True)
        whole = template.render(adapted, tools)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._diverging_answer(messages, tools)
        if prompt.rstrip().endswith(THINK) and END_THINK not in answer:
            # Inference opens a reasoning block, which this template prints for no finished answer.
            thought = split_reasoning(last).get("reasoning_content", "")
            answer = f"{thought}\n{END_THINK}\n\n{answer.lstrip()}"
        if "tool_calls" in last:
            ending = template.call_ending
        else:
            ending = template.ending
        if answer.endswith(ending.surplus):
            answer = answer.removesuffix(ending.surplus)
        else:
            answer = answer.rstrip()
        return prompt, answer + ending.missing

    def _diverging_answer(self, messages: list[Message], tools: Tools) -> str:
        """The finished chat does not begin with the prompt. Compare the two from the end of the last question."""
        *history, previous, last = messages
        adapted = self.template.adapt([*history, previous | {"content": previous["content"] + _ANCHOR}, last])
        prompt = self.template.render(adapted[:-1], tools, prompt=True).partition(_ANCHOR)[2]
        _, found, whole = self.template.render(adapted, tools).partition(_ANCHOR)
        if not found:
            raise Dropped(*_lost(_a_message(previous["role"])))
        shared = 0
        for ours, theirs in zip(_ATOM.finditer(prompt), _ATOM.finditer(whole), strict=False):
            if ours.group() != theirs.group():
                break
            shared = ours.end()
        extra = prompt[shared:].strip()
        answer = whole[shared:]
        if extra.endswith(THINK):
            return answer.lstrip().removeprefix(THINK).lstrip("\n")
        if extra and "reasoning_content" in last:
            raise Dropped(*_REASONING_OFF)
        if extra and answer.lstrip().startswith(extra):
            return answer.lstrip().removeprefix(extra).lstrip("\n")
        return answer

    def _find_loss(self, outlines: tuple[_Outline, ...], has_tools: bool) -> Reason | None:
        """Render a chat of this outline with a unique word in every place, and look for the words."""
        messages = []
        wanted: dict[str, Reason] = {}  # each word, and the reason to give if it is missing
        for at, outline in enumerate(outlines):
            is_last = at == len(outlines) - 1
            message = said(outline.role, f"Probe{at}Text" if outline.has_text else "")
            values = [f"Probe{at}Value{call}x" for call in range(outline.calls)]
            if values:
                message["tool_calls"] = [probe_call("probe_tool", value) for value in values]
                wanted |= dict.fromkeys(values, _lost("a tool call"))
            if outline.has_text and not values:
                wanted[message["content"]] = _lost(_a_message(outline.role))
            elif outline.has_text and is_last:  # what went with an earlier call is reasoning, to some templates
                wanted[message["content"]] = _lost("text beside a tool call")
            if outline.has_reasoning:
                message["reasoning_content"] = f"Probe{at}Thought"
                if is_last:
                    wanted[message["reasoning_content"]] = _REASONING_OFF
            messages.append(message)
        tools = None
        if has_tools:
            tools = [probe_tool("probe_tool"), probe_tool("probe_offer")]
            wanted["probe_offer"] = _lost("tools")
        shown = set(_PROBE_WORD.findall("".join(self._texts(messages, tools))))
        return next((loss for word, loss in wanted.items() if word not in shown), None)


def _outline(message: Message) -> _Outline:
    has_text = bool(message["content"].strip())
    return _Outline(message["role"], has_text, "reasoning_content" in message, len(message.get("tool_calls", ())))


def _a_message(role: str) -> str:
    if role == "assistant":
        return "an earlier answer"
    return f"a {role} message"


def _lost(what: str) -> Reason:
    return Reason(f"with {what} that the chat template leaves out", OTHER_TEMPLATE)


def _holds(text: str, content: str) -> bool:
    """Return whether all the words of `content` are in `text`, in order.

    Templates may change the space between them.
    """
    if content.strip() in text:
        return True
    at = 0
    for word in content.replace(THINK, " ").replace(END_THINK, " ").split():
        at = text.find(word, at)
        if at < 0:
            return False
        at += len(word)
    return True
