"""An endpoint's answer as the tokens that its model wrote, which engines tell only in part."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile

from truetune.data.rendering.turns import Turns
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.rows import Chat, Dropped
from truetune.exporting.verification.questions import Question
from truetune.exporting.verification.served import Reply, ScoredToken

_SURE_MATCH = 3  # tokens in a row
_UNTOLD_TOKENS = 2  # at an answer's end: its stop token, and white space that was trimmed


@dataclass(frozen=True)
class Answer:
    """A reply, in tokens.

    Attributes:
        ids: The tokens that the model wrote, as far as they are known.
        scores: What the endpoint said of some of them, by their place.
        is_as_written: False if `ids` were worked out from the reply's message.
    """

    question: Question
    reply: Reply
    ids: list[int]
    scores: dict[int, ScoredToken]
    is_as_written: bool


def read_answer(encoder: RowEncoder, question: Question, reply: Reply, stops: Collection[int]) -> Answer:
    """Take the tokens from the log-probs if all are there. Otherwise encode the message, and match them to that."""
    told = [token.id for token in reply.scored]
    is_parsed = "reasoning_content" in reply.message or "tool_calls" in reply.message
    stop_is_untold = bool(told) and reply.finished and not is_parsed and told[-1] not in stops
    if told and (len(told) == reply.length or (stop_is_untold and len(told) + 1 == reply.length)):
        ids = [token for token in takewhile(lambda token: token is not None, told) if token is not None]
        return Answer(question, reply, ids, dict(enumerate(reply.scored[: len(ids)])), len(ids) == len(told))
    ids = _encoded(encoder, question, reply)
    has_other_length = reply.length is not None and not 0 <= reply.length - len(ids) <= _UNTOLD_TOKENS
    if has_other_length or "\ufffd" in reply.message["content"]:
        return Answer(question, reply, [], {}, is_as_written=False)  # the model wrote it in another way
    scores: dict[int, ScoredToken] = {}
    for at, start, size in SequenceMatcher(None, ids, told, autojunk=False).get_matching_blocks():
        if size >= min(_SURE_MATCH, len(told)):
            scores |= {at + step: reply.scored[start + step] for step in range(size)}
    return Answer(question, reply, ids, scores, is_as_written=False)


def _encoded(encoder: RowEncoder, question: Question, reply: Reply) -> list[int]:
    text = reply.message["content"]
    if isinstance(question.asked, Chat) and len(reply.message) > 2:  # it has reasoning or calls
        text = ""
        with suppress(Dropped, IndexError):
            messages = [*question.asked.messages, reply.message]
            _, text = Turns(encoder.template).texts(messages, question.tools, reply.finished)
    prompt = encoder.tokenizer.decode(question.ids, clean_up_tokenization_spaces=False)
    if text:
        return encoder.text.extend(prompt, question.ids, text)[len(question.ids) :]
    return []
