"""How the prompt that an endpoint gives its model differs from the run's."""

import os
from collections import Counter
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from truetune.exporting.verification.served import SeenPrompt

REORDERED = "reordered"
_SHOWN_BEFORE = 30  # characters
_SHOWN_AFTER = 50


class Difference(NamedTuple):
    """A kind of difference, and a sentence on it."""

    code: str
    text: str


def prompt_difference(tokenizer: PreTrainedTokenizerBase, expected: list[int], seen: SeenPrompt) -> Difference | None:
    """Compare the tokens, or else the text and the number of tokens, or else the number alone."""
    bos = tokenizer.bos_token or ""
    ours = _decoded(tokenizer, expected)
    if seen.ids is None:
        theirs = seen.text
    else:
        theirs = _decoded(tokenizer, seen.ids)
    if seen.ids == expected:
        return None
    if theirs is not None and _without(bos, theirs) != _without(bos, ours):
        is_reordered = Counter(_without(bos, theirs)) == Counter(_without(bos, ours))
        code = REORDERED if is_reordered else "other_template"
        return Difference(code, f"The chat is laid out in another way: {_first_difference(theirs, ours, bos)}.")
    if seen.count is None or (seen.ids is None and seen.count == len(expected)):
        return None
    counts = f"it has {seen.count:,} tokens, and the run gives it {len(expected):,}"
    if seen.ids is None:
        has_extra_bos = bool(bos) and seen.count == len(expected) + 1
    else:
        has_extra_bos = seen.ids == [tokenizer.bos_token_id, *expected]
    if has_extra_bos:
        surely = "" if theirs else "most likely "
        which = "an extra"
        if expected[0] == tokenizer.bos_token_id:
            which = "a doubled"
        return Difference("doubled_bos", f"The prompt {surely}starts with {which} BOS token, {bos}: {counts}.")
    if theirs is None:
        return Difference("other_template", f"The prompt is another, which the endpoint does not show: {counts}.")
    if expected[0] == tokenizer.bos_token_id and seen.count == len(expected) - 1:
        return Difference("other_template", f"The prompt lacks its BOS token, {bos}: {counts}.")
    if seen.ids is None and seen.count < len(expected) and seen.count % 256 in (0, 255):
        return Difference("prompt_cut", f"The prompt is cut short: {counts}.")
    return Difference("other_tokens", f"The prompt has the right text, in other tokens: {counts}.")


def _decoded(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    known = [token for token in ids if 0 <= token < len(tokenizer)]
    return str(tokenizer.decode(known, clean_up_tokenization_spaces=False))


def _without(bos: str, text: str) -> str:
    while bos and text.startswith(bos):
        text = text.removeprefix(bos)
    return text


def _first_difference(theirs: str, ours: str, bos: str) -> str:
    theirs = _without(bos, theirs)
    ours = _without(bos, ours)
    at = len(os.path.commonprefix([theirs, ours]))  # noqa: RUF071
    place = "at the start"
    if at:
        place = f"after {ours[max(at - _SHOWN_BEFORE, 0) : at]!r}"
    return f"{place} it has {theirs[at : at + _SHOWN_AFTER]!r}, where the run has {ours[at : at + _SHOWN_AFTER]!r}"
