"""A conversation with a run's starting model and its tuned one. Answers are written by a thread of their own."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from truetune.errors import TruetuneError, notice_of
from truetune.notices import Notice, recorded_notices
from truetune.web.models import Models
from truetune.web.run import Run

if TYPE_CHECKING:
    from truetune.chat import Chat

_NO_TEMPLATE = Notice("not_a_chat_model", "This model does not chat. It continues your text.")


@dataclass
class Question:
    """A visitor's message, and how it is to be answered."""

    text: str
    image: bytes | None = None
    thumbnail: str = ""  # HTML
    system_prompt: str | None = None  # None for the run's own
    max_new_tokens: int = 256
    temperature: float = 0.0

    def message(self) -> dict[str, object]:
        if self.image is None:
            return {"role": "user", "content": self.text}
        parts = [{"type": "image", "image": self.image}, {"type": "text", "text": self.text}]
        return {"role": "user", "content": parts}


@dataclass
class Exchange:
    """A question, and one model's answer so far."""

    question: Question
    answer: str = ""


@dataclass
class Side:
    """One model's half. Each model sees the same questions, and its own answers."""

    exchanges: list[Exchange] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)  # about the latest answer

    def messages(self, system_prompt: str | None) -> list[dict[str, object]]:
        """Return the chat up to the latest question."""
        messages: list[dict[str, object]] = []
        if system_prompt:
            messages.append({"role": "system", "content": system_prompt})
        for exchange in self.exchanges:
            messages += [exchange.question.message(), {"role": "assistant", "content": exchange.answer}]
        return messages[:-1]

    def withdraw(self, question: Question) -> None:
        self.exchanges = [exchange for exchange in self.exchanges if exchange.question is not question]


class Conversation:
    """The same questions, with each model's answers."""

    def __init__(self) -> None:
        self.before = Side()
        self.after = Side()
        self.is_loading = False
        self.failure: Notice | None = None
        self.unanswered = ""  # the message that `failure` is about, so that it need not be typed again
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_answering(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def ask(self, question: Question, run: Run, models: Models) -> None:
        """Start both answers, and return at once."""
        for side in (self.before, self.after):
            side.exchanges.append(Exchange(question))
            side.notices = []
        self.failure = None
        self.is_loading = True
        self._stopped.clear()
        self._thread = threading.Thread(target=self._answer, args=(question, run, models), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the answers after their next token. What they have said so far is kept."""
        self._stopped.set()

    def fail(self, error: Exception, unanswered: str = "") -> None:
        self.failure = notice_of(error)
        self.unanswered = unanswered

    def _answer(self, question: Question, run: Run, models: Models) -> None:
        try:
            self._write(question, run, models)
        except Exception as error:
            self.fail(error, question.text)
        self.is_loading = False
        stopped_at_once = self._stopped.is_set() and not self.after.exchanges[-1].answer
        if self.failure is not None or stopped_at_once:
            self.before.withdraw(question)
            self.after.withdraw(question)

    def _write(self, question: Question, run: Run, models: Models) -> None:
        """Add to each side's answer in turn, a piece at a time. Other work can take its turn between pieces."""
        turns = models.runs.turns
        with turns.take("the loading of a chat's models"), recorded_notices():
            pair = models.pair(run)
        self.is_loading = False
        chats = [(self.after, pair.tuned)]
        if isinstance(pair.start, Notice):
            self.before.withdraw(question)
            self.before.notices.append(pair.start)
        else:
            chats.insert(0, (self.before, pair.start))
        with ExitStack() as stack:
            writing = [(side, stack.enter_context(closing(_pieces(chat, side, question)))) for side, chat in chats]
            while writing and not self._stopped.is_set():
                side, pieces = writing.pop(0)
                with turns.take("a chat's next word"), recorded_notices(side.notices):
                    piece = self._next_piece(side, pieces, question)
                if piece is not None:
                    side.exchanges[-1].answer += piece
                    writing.append((side, pieces))

    def _next_piece(self, side: Side, pieces: Iterator[str], question: Question) -> str | None:
        try:
            return next(pieces, None)
        except TruetuneError as error:
            if side is self.after:
                raise
            side.withdraw(question)  # the tuned model answers all the same
            side.notices.append(error.notice)
            return None


def _pieces(chat: "Chat", side: Side, question: Question) -> Generator[str, None, None]:
    if not chat.has_template:
        side.notices.append(_NO_TEMPLATE)
    messages = side.messages(question.system_prompt)
    yield from chat.stream(messages, max_new_tokens=question.max_new_tokens, temperature=question.temperature)
