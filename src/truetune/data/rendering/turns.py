"""For one answer of a chat: the prompt that inference shows, and the text that the model must write after it."""

import re
from functools import lru_cache

from truetune.data.rendering.template import OTHER_TEMPLATE, Template, Tools, probe_call, probe_tool
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Dropped, Message

THINK, END_THINK = "<think>", "</think>"
_ATOM = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|.", re.DOTALL)
_ANCHOR = "ProbeAnchor7"
_REASONING_OFF = (
    "with reasoning that the chat template leaves out or closes before it starts: "
    "turn it on with --chat_template_kwargs (often enable_thinking=true), " + OTHER_TEMPLATE
)
Outline = tuple[tuple[str, bool, bool, int], ...]  # of each message: role, has text, has reasoning, count of calls


def split_reasoning(message: Message) -> Message:
    """Move a leading `<think>` block of an answer to its reasoning field."""
    content = message["content"].lstrip()
    if not content.startswith(THINK) or END_THINK not in content or "reasoning_content" in message:
        return message
    thought, _, rest = content.removeprefix(THINK).partition(END_THINK)
    reasoning = {"reasoning_content": thought.strip("\n")} if thought.strip() else {}
    return message | reasoning | {"content": rest.lstrip("\n")}


class Turns:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._losses = lru_cache(4096)(self._find_loss)

    def texts(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The prompt and the answer for the last of `messages`. `Dropped` if the template would lose any of them."""
        outline = tuple(
            (m["role"], bool(m["content"].strip()), "reasoning_content" in m, len(m.get("tool_calls", ())))
            for m in messages
        )
        prompt, answer = self._texts(messages, tools)
        if loss := self._losses(outline, bool(tools)):
            raise Dropped(loss)
        if not _holds(answer, messages[-1]["content"]):
            thinks = END_THINK in messages[-1]["content"]
            raise Dropped(_REASONING_OFF if thinks else f"with an answer that the chat template cuts: {OTHER_TEMPLATE}")
        return prompt, answer

    def _texts(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        template, last = self.template, messages[-1]
        adapted = template.adapt(messages)
        prompt, whole = template.render(adapted[:-1], tools, prompt=True), template.render(adapted, tools)
        answer = whole[len(prompt) :] if whole.startswith(prompt) else self._diverging_answer(messages, tools)
        if prompt.rstrip().endswith(THINK) and END_THINK not in answer:
            # Inference opens a reasoning block, which this template prints for no finished answer.
            thought = split_reasoning(last).get("reasoning_content", "")
            answer = f"{thought}\n{END_THINK}\n\n{answer.lstrip()}"
        ending = template.call_ending if "tool_calls" in last else template.ending
        answer = answer.removesuffix(ending.surplus) if answer.endswith(ending.surplus) else answer.rstrip()
        return prompt, answer + ending.missing

    def _diverging_answer(self, messages: list[Message], tools: Tools) -> str:
        """The finished chat does not begin with the prompt. Compare the two from the end of the last question."""
        *history, previous, last = messages
        adapted = self.template.adapt([*history, previous | {"content": previous["content"] + _ANCHOR}, last])
        prompt = self.template.render(adapted[:-1], tools, prompt=True).partition(_ANCHOR)[2]
        _, found, whole = self.template.render(adapted, tools).partition(_ANCHOR)
        if not found:
            raise Dropped(_lost(_a_message(previous["role"])))
        shared = 0
        for ours, theirs in zip(_ATOM.finditer(prompt), _ATOM.finditer(whole), strict=False):
            if ours.group() != theirs.group():
                break
            shared = ours.end()
        extra, answer = prompt[shared:].strip(), whole[shared:]
        if extra.endswith(THINK):
            return answer.lstrip().removeprefix(THINK).lstrip("\n")
        if extra and "reasoning_content" in last:
            raise Dropped(_REASONING_OFF)
        if extra and answer.lstrip().startswith(extra):
            return answer.lstrip().removeprefix(extra).lstrip("\n")
        return answer

    def _find_loss(self, outline: Outline, has_tools: bool) -> str | None:
        """Render a chat of this outline with a unique word in every place, and look for the words."""
        messages = []
        wanted: dict[str, str] = {}  # each word, and the reason to give if it is missing
        for at, (role, has_text, has_reasoning, calls) in enumerate(outline):
            message = said(role, f"Probe{at}Text" if has_text else "")
            if has_reasoning:
                message["reasoning_content"] = f"Probe{at}Thought"
            if calls:
                message["tool_calls"] = [probe_call("probe_tool", f"Probe{at}Value{call}x") for call in range(calls)]
            messages.append(message)
            last = at == len(outline) - 1
            wanted |= {f"Probe{at}Value{call}x": _lost("a tool call") for call in range(calls)}
            if has_text and (last or not calls):  # what went with an earlier call is reasoning, to some templates
                wanted[message["content"]] = _lost("text beside a tool call" if calls else _a_message(role))
            if has_reasoning and last:
                wanted[message["reasoning_content"]] = _REASONING_OFF
        tools = [probe_tool("probe_tool"), probe_tool("probe_offer")] if has_tools else None
        wanted |= {"probe_offer": _lost("tools")} if has_tools else {}
        text = "".join(self._texts(messages, tools))
        return next((loss for word, loss in wanted.items() if word not in text), None)


def _a_message(role: str) -> str:
    return "an earlier answer" if role == "assistant" else f"a {role} message"


def _lost(what: str) -> str:
    return f"with {what} that the chat template leaves out: {OTHER_TEMPLATE}"


def _holds(text: str, content: str) -> bool:
    """Whether all the words of `content` are in `text`, in order. Templates may change the space between them."""
    if content.strip() in text:
        return True
    at = 0
    for word in content.replace(THINK, " ").replace(END_THINK, " ").split():
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
