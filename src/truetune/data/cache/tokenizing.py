"""Turn a source's rows into blocks of trees, in order, on all cores."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from truetune import console
from truetune.data.cache.token_store import MALFORMED, Block, token_type
from truetune.data.images.stored import file_stamps, row_weight
from truetune.data.rendering.renderer import Renderer, TooLong
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.ledger import FILE, Remark, remarks
from truetune.data.schemas.rows import BadRow, Document, Dropped, Kind, kind_of
from truetune.data.sources.formats.readers import DataFile, read_file
from truetune.data.sources.opening import bad_row
from truetune.errors import InputError, RunError

SECONDS_ALONE = 1.0  # a small file is done before other processes would have started
_BLOCK_ROWS = 256
_BLOCK_CHARACTERS = 2**21
_MOST_WORKERS = 32  # one process reads the files, and cannot feed more
Entry = tuple[int, int, Any]  # the file's index, the line, and the row, its fault or a remark on the line


@dataclass(frozen=True)
class TokenizeTask:
    files: list[DataFile]
    finder: ShapeFinder
    kind: Kind
    renderer: Renderer
    skip_bad_rows: bool

    def run(self, entries: list[Entry]) -> Block:
        block = Block(token_type(self.renderer.options.vocabulary))
        for file, line, value in entries:
            if isinstance(value, Remark):
                block.ledger.add([value], file, line)
                continue
            try:
                with remarks() as found:
                    row = self._read(value, block, self.files[file])
                block.ledger.add(found, file, line)
                block.keep(file, line, self.renderer.render(row))
            except Dropped as reason:
                block.drop(file, line, str(reason))
            except BadRow as fault:
                if not self.skip_bad_rows:
                    raise bad_row(self.files[file], line, fault) from None
                block.drop(file, line, MALFORMED)
                block.skipped.append((file, line, str(fault)))
            except TooLong as fault:
                advice = "Raise --max_length, or set --too_long to truncate or drop"
                raise InputError(f"{self.files[file].place(line)}: {fault}. {advice}.") from None
        return block

    def place(self, file: int, line: int) -> str:
        return self.files[file].place(line)

    def _read(self, value: Any, block: Block, file: DataFile) -> Any:
        if isinstance(value, BadRow):
            raise value
        row, shape = self.finder.read(value, file.path.parent)
        block.image_files += file_stamps(row)
        if kind_of(row) != self.kind and not (isinstance(row, Document) and self.renderer.options.whole_text):
            mixed = ". To mix text and chats, set --objective sft" * ((self.kind, kind_of(row)) == ("text", "chats"))
            raise BadRow(f"its shape is {shape}, but the rows before it are {self.kind}{mixed}")
        if self.renderer.template is None and kind_of(row) == "chats":
            raise BadRow("it is a chat, and the model has no chat template. Set --chat_template plain")
        block.shapes[shape] += 1
        return row


def build_blocks(job: TokenizeTask, label: str) -> Iterator[Block]:
    with console.progress(f"Tokenizing {label}", None) as advance:
        for block in _blocks(job):
            advance(len(block.rows), "rows")
            yield block


def usable_cores() -> int:
    """Workers are forked, so that they start at once with the tokenizer loaded. That is safe on Linux only."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _blocks(job: TokenizeTask) -> Iterator[Block]:
    batches, started, cores = _batches(job), time.monotonic(), usable_cores()
    for batch in batches:
        if cores > 1 and time.monotonic() - started >= SECONDS_ALONE:
            yield from _in_workers(job, chain([batch], batches), cores)
            return
        yield job.run(batch)


def _batches(job: TokenizeTask) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0

    def say(index: int, line: int, text: str) -> None:
        batch.append((index, line, Remark(FILE, text)))

    for index, file in enumerate(job.files):
        for line, value in read_file(file, job.finder.knows, partial(say, index)):
            batch.append((index, line, value))
            if isinstance(value, dict):
                size += row_weight(value) + sum(len(cell) for cell in value.values() if isinstance(cell, str | list))
            if (
                len(batch) >= _BLOCK_ROWS
                or size > _BLOCK_CHARACTERS
                or (isinstance(value, BadRow) and not job.skip_bad_rows)
            ):
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _in_workers(job: TokenizeTask, batches: Iterator[list[Entry]], cores: int) -> Iterator[Block]:
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (job, os.getpid()))
    waiting: deque[Future[Block]] = deque()
    try:
        for batch in batches:
            waiting.append(pool.submit(_run_in_worker, batch))
            if len(waiting) > 3 * cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenExecutor:
        raise RunError("A process that was tokenizing the data was killed. Is the machine out of memory?") from None
    finally:
        pool.shutdown(cancel_futures=True)


_job: TokenizeTask


def _start_worker(job: TokenizeTask, parent: int) -> None:
    global _job
    _job = job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A worker holds the cache's lock too, so it must not outlive a parent that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run_in_worker(batch: list[Entry]) -> Block:
    return _job.run(batch)
