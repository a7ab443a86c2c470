"""Render a long chat without running the template over all its history for each answer.

The text between two answers comes from rendering those two exchanges alone. The result is then compared with the
template's own, for the first answer, a middle one and the last.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise, takewhile

import numpy as np

from truetune.core.tree import TokenPath
from truetune.data.rendering.turns import Turns
from truetune.data.schemas.rows import Chat, Dropped, Message

Texts = tuple[str, str]  # a prompt, and its answer
LONG = 32  # answers
MOST_REWRITTEN = 1000  # answers of a chat that has to be rendered anew for each
MOST_REWRITTEN_TOKENS = 1 << 25  # in all its renderings that do not go on from each other


class _Rewritten(Exception):
    """The chat is not one growing sequence."""


def growing_path(turns: Turns, chat: Chat, answers: list[int], limit: int) -> TokenPath | None:
    """Return the chat up to the first prompt that fills `limit`, or None if its answers must be rendered one by one."""
    with suppress(_Rewritten, Dropped):
        return _path(turns, chat, answers, limit)
    return None


def _path(turns: Turns, chat: Chat, answers: list[int], limit: int) -> TokenPath:
    encoder = turns.template.encoder
    texts = []  # before each answer, and of it
    spans = []  # of each answer's tokens
    settled: list[int] = []  # the ids before the last marker, which no later text can change
    tail = ""  # the text from that marker on
    tail_ids: list[int] = []
    for at, (between, answer) in zip(answers, _additions(turns, chat, answers), strict=False):
        text = tail + between + answer
        if len(text) > 64 * limit:  # mostly past the limit, and not worth tokenizing
            raise _Rewritten
        prompt_ids = encoder.encode(tail + between)
        ids = encoder.encode(text)
        if prompt_ids[: len(tail_ids)] != tail_ids or ids[: len(prompt_ids)] != prompt_ids or ids == prompt_ids:
            raise _Rewritten
        texts += [between, answer]
        spans.append((len(settled) + len(prompt_ids), len(settled) + len(ids)))
        tail = text[encoder.last_cut(text) :]
        tail_ids = encoder.encode(tail)
        settled += ids[: len(ids) - len(tail_ids)]
        if spans[-1][0] >= limit and chat.messages[at - 1]["role"] == "user":
            break
    for turn in {len(spans) // 2, len(spans) - 1}:
        own = turns.texts(chat.messages[: answers[turn] + 1], chat.tools)
        if own != ("".join(texts[: 2 * turn + 1]), texts[2 * turn + 1]):
            raise _Rewritten
    trained = np.zeros(spans[-1][1], dtype=bool)
    for start, end in spans:
        trained[start:end] = True
    return TokenPath.of(settled + tail_ids, trained)


def _additions(turns: Turns, chat: Chat, answers: list[int]) -> Iterator[tuple[str, str]]:
    """For each answer: the text since the answer before it, and its own."""
    yield turns.texts(chat.messages[: answers[0] + 1], chat.tools)
    for (earlier_prompt, earlier_answer), (prompt, answer) in _neighbours(turns, chat, answers):
        earlier = earlier_prompt + earlier_answer
        if not prompt.startswith(earlier):
            raise _Rewritten
        yield prompt[len(earlier) :], answer


def rewritten_texts(
    turns: Turns, chat: Chat, answers: list[int], stops: Callable[[int, str], bool]
) -> list[Texts] | None:
    """Return each answer with its prompt, where the template rewrites no more than the exchange before it.

    They end with the first for whose place and prompt `stops` is true. None if they must be rendered one by one.
    """
    with suppress(_Rewritten, Dropped):
        return _rewritten_texts(turns, chat, answers, stops)
    return None


def _rewritten_texts(turns: Turns, chat: Chat, answers: list[int], stops: Callable[[int, str], bool]) -> list[Texts]:
    texts = [turns.texts(chat.messages[: answers[0] + 1], chat.tools)]
    for (earlier, _), (later, answer) in _neighbours(turns, chat, answers):
        prompt, _ = texts[-1]
        if stops(answers[len(texts) - 1], prompt):
            break
        shared = len(os.path.commonprefix([earlier, later]))  # noqa: RUF071
        if not prompt.endswith(earlier[shared:]):
            raise _Rewritten
        texts.append((prompt.removesuffix(earlier[shared:]) + later[shared:], answer))
    for turn in {len(texts) // 2, len(texts) - 1}:
        if texts[turn] != turns.texts(chat.messages[: answers[turn] + 1], chat.tools):
            raise _Rewritten
    return texts


def _neighbours(turns: Turns, chat: Chat, answers: list[int]) -> Iterator[tuple[Texts, Texts]]:
    """Render each two answers in a row with no history before the first one's question."""
    messages = chat.messages
    opening = list(takewhile(_is_system, messages))

    @lru_cache(1)  # while tools are called, the later of one pair is the earlier of the next
    def texts(start: int, last: int) -> Texts:
        return turns.texts([*opening, *messages[start : last + 1]], chat.tools)

    for before, at in pairwise(answers):
        start = next((i for i in range(before, len(opening), -1) if messages[i]["role"] == "user"), len(opening))
        yield texts(start, before), texts(start, at)


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")
