"""Keep a text that is under judgement from acting as a part of the judge's prompt."""

import hashlib
import re
from collections.abc import Mapping

# An endpoint's tokenizer is not known, and would take these for the end of a turn.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜][^<>\s]*>|[^<>\s]*[|｜]>|/?s>|[be]os>|(?:start|end)_of_turn>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
_WORD_JOINER = "\u2060"


def without_control_tokens(text: str) -> str:
    """Break what a chat template would read as a control token, with a character that has no width."""
    return _CONTROL_TOKEN.sub(lambda opening: opening[0] + _WORD_JOINER, text)


def fenced(texts: Mapping[str, str]) -> tuple[str, str]:
    """Put each text between tags of its name, and return them with the code that the tags carry.

    The code is a hash of the texts, so that none of them can hold it, and the same texts give the same prompt.
    """
    code = hashlib.sha256(ascii(sorted(texts.values())).encode()).hexdigest()[:12]
    blocks = [f"<{name}-{code}>\n{without_control_tokens(text)}\n</{name}-{code}>" for name, text in texts.items()]
    return "\n\n".join(blocks), code
