"""What truetune prints. Results go to stdout; progress and notices go to stderr."""

import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Protocol

from truetune import notices, urls

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_PROGRESS_SECONDS = 10.0
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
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
    """Print a line of progress, to stderr."""
    if not _muted:
        print(printable(urls.with_urls(text)), file=sys.stderr, flush=True)


def result(text: str) -> None:
    """Print a command's result, to stdout."""
    if not _muted:
        print(printable(urls.with_urls(text)), flush=True)


class _TerminalHandler(logging.Handler):
    """Writes notices to stderr, as it is at that moment: a progress bar or a test may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


notices.LOGGER.addHandler(_TerminalHandler())
notices.LOGGER.propagate = False  # else a program that has set up logging would see each notice twice
if notices.LOGGER.level == logging.NOTSET:
    notices.LOGGER.setLevel(logging.WARNING)


def table(rows: Sequence[tuple[str, str]]) -> str:
    """Lay out labels and values in two indented columns."""
    width = max((len(label) for label, _ in rows), default=0)
    return "\n".join(f"  {label:<{width}}  {value}" for label, value in rows)


def duration(seconds: float) -> str:
    """Format a time as 4:05 or 1:04:05."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minute:02}:{second:02}"
    return f"{minute}:{second:02}"


class Advance(Protocol):
    """Moves a bar on by `amount`, and shows `detail` beside it."""

    def __call__(self, amount: int = 1, detail: str = "") -> None: ...


@contextmanager
def progress(label: str, total: int | None, done: int = 0, every: float = _PLAIN_PROGRESS_SECONDS) -> Iterator[Advance]:
    """Show a bar on a terminal. Where stderr is piped, print a plain line at most `every` so many seconds."""
    if _muted or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _plain_progress(label, total, done, every)
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=total, completed=done, detail="")

        def advance(amount: int = 1, detail: str = "") -> None:
            _note_progress()
            bar.update(task, advance=amount, detail=printable(detail))

        yield advance


def _plain_progress(label: str, total: int | None, done: int, every: float) -> Advance:
    printed_at = time.monotonic()
    of_total = f"/{total:,}" if total else ""

    def advance(amount: int = 1, detail: str = "") -> None:
        nonlocal done, printed_at
        _note_progress()
        done += amount
        if time.monotonic() - printed_at >= every:
            printed_at = time.monotonic()
            say(f"{label} {done:,}{of_total}  {detail}".rstrip())

    return advance


def _note_progress() -> None:
    global last_progress
    last_progress = time.monotonic()


class _LibraryLogs:
    """Drops the warnings that installed libraries log, while any thread asks for it.

    Libraries add their own handlers and reset their own levels when they are imported, which may be later. The
    factory of log records is the one place that they all pass. truetune's log and the user's own are left alone.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests = 0
        self._make_record = logging.getLogRecordFactory()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            if self._requests == 0:
                self._make_record = logging.getLogRecordFactory()
                logging.setLogRecordFactory(self._record)
            self._requests += 1
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                if self._requests == 0:
                    logging.setLogRecordFactory(self._make_record)

    def _record(self, *arguments: object, **keywords: object) -> logging.LogRecord:
        record = self._make_record(*arguments, **keywords)
        if record.name is None or record.name == notices.LOGGER.name or record.levelno > logging.WARNING:
            return record
        if _LIBRARY_FOLDERS.intersection(PurePath(record.pathname).parts):
            record.levelno = logging.NOTSET - 1  # below what any handler takes
        return record


_library_logs = _LibraryLogs()


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings and bars for a while. TRUETUNE_DEBUG=1 shows them."""
    if os.environ.get("TRUETUNE_DEBUG"):
        yield
        return
    with _library_logs.hidden(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from transformers.utils import logging as transformers_logging

        had_bars = transformers_logging.is_progress_bar_enabled()
        transformers_logging.disable_progress_bar()
        try:
            yield
        finally:
            if had_bars:
                transformers_logging.enable_progress_bar()
