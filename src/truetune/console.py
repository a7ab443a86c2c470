"""Everything that truetune says. Results go to stdout; progress and notices go to stderr."""

import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_PROGRESS_SECONDS = 10.0
_listeners: list[tuple[int, list[str]]] = []  # each with its thread
_listeners_lock = threading.Lock()
_muted = False
last_progress = 0.0  # when any bar last advanced, by `time.monotonic`


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot act on the terminal. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def mute(muted: bool = True) -> None:
    """Silence this process: all workers but one do."""
    global _muted
    _muted = muted


def say(text: str) -> None:
    if not _muted:
        print(printable(text), file=sys.stderr, flush=True)


def result(text: str) -> None:
    if not _muted:
        print(printable(text), flush=True)


def notice(text: str) -> None:
    """Say that something is dropped, cut, guessed or slowed, and why."""
    # A thread that listens keeps its notices to itself, as the page's checks and pushes run side by side.
    own = [listener for thread, listener in _listeners if thread == threading.get_ident()]
    listeners = own or [listener for _, listener in _listeners]
    if listeners and text in listeners[-1]:
        return
    for listener in listeners:
        listener.append(text)
    say(f"note: {text}")


@contextmanager
def recorded_notices() -> Iterator[list[str]]:
    """Collect the notices given inside the block. Each is said once."""
    entry: tuple[int, list[str]] = threading.get_ident(), []
    with _listeners_lock:
        _listeners.append(entry)
    try:
        yield entry[1]
    finally:
        with _listeners_lock:
            _listeners[:] = [other for other in _listeners if other is not entry]


def table(rows: Sequence[tuple[str, str]]) -> str:
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join(f"  {label:<{width}}  {value}" for label, value in rows)


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


class Advance(Protocol):
    def __call__(self, amount: int = 1, detail: str = "") -> None: ...


@contextmanager
def progress(label: str, total: int | None, done: int = 0, every: float = _PLAIN_PROGRESS_SECONDS) -> Iterator[Advance]:
    """A bar on a terminal. When piped, a plain line at most `every` so many seconds."""
    if _muted or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _noted(_plain_progress(label, total, done, every))
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    text: Callable[[str], TextColumn] = lambda template: TextColumn(template, markup=False)  # noqa: E731
    columns = text("{task.description}"), BarColumn(20), MofNCompleteColumn(), text("{task.fields[detail]}")
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=total, completed=done, detail="")
        yield _noted(lambda amount=1, detail="": bar.update(task, advance=amount, detail=printable(detail)))


def _noted(advance: Advance) -> Advance:
    def noted(amount: int = 1, detail: str = "") -> None:
        global last_progress
        last_progress = time.monotonic()
        advance(amount, detail)

    return noted


def _plain_progress(label: str, total: int | None, done: int, every: float) -> Advance:
    last = time.monotonic()

    def advance(amount: int = 1, detail: str = "") -> None:
        nonlocal done, last
        done += amount
        if time.monotonic() - last >= every:
            last = time.monotonic()
            say(f"{label} {done:,}{f'/{total:,}' if total else ''}  {detail}".rstrip())

    return advance


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings and bars for a while. TRUETUNE_DEBUG=1 shows them."""
    if os.environ.get("TRUETUNE_DEBUG"):
        yield
        return
    disabled_before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from transformers.utils import logging as transformers_logging

        had_bars = transformers_logging.is_progress_bar_enabled()
        transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.disable(disabled_before)
            if had_bars:
                transformers_logging.enable_progress_bar()
