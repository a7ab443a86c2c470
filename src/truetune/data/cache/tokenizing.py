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
from typing import Any, NamedTuple

import numpy as np

from truetune import console
from truetune.data.cache.token_store import Block, token_type
from truetune.data.images.stored import file_stamps, row_weight
from truetune.data.rendering.renderer import Options
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.schemas.remarks import FILE, Remark
from truetune.data.schemas.rows import BadRow, Document, Dropped, Kind, Row, kind_of
from truetune.data.sources.formats.readers import DataFile, read_file
from truetune.data.sources.opening import SKIP_BAD_ROWS, row_error
from truetune.errors import RunError

SECONDS_ALONE = 1.0  # a small file is done before other processes would have started
_BLOCK_ROWS = 256
_BLOCK_CHARACTERS = 2**21
_MOST_WORKERS = 32  # one process reads the files, and cannot feed more


class Entry(NamedTuple):
    """One line of a source, as it was read."""

    file: int  # its index
    line: int
    value: Any  # the row, its `BadRow`, or a `Remark` on the line


@dataclass(frozen=True)
class TokenizeTask:
    """One source's files, and how their rows are encoded."""

    encoder: RowEncoder
    files: list[DataFile]
    finder: ShapeFinder
    kind: Kind  # that all its rows must have
    options: Options

    @property
    def dtype(self) -> np.dtype[Any]:
        return token_type(self.options.vocabulary)

    def run(self, entries: list[Entry]) -> Block:
        block = Block(self.dtype)
        for entry in entries:
            if isinstance(entry.value, Remark):
                block.remarks.add([entry.value], entry.file, entry.line)
            else:
                self._add_row(entry, block)
        return block

    def place(self, file: int, line: int) -> str:
        return self.files[file].place(line)

    def _add_row(self, entry: Entry, block: Block) -> None:
        file, line, value = entry
        folder = self.files[file].path.parent
        encoded = self.encoder.encode_row(value, self.finder, self.options, folder, partial(self._check, block))
        error = encoded.error
        if error is None:
            block.keep(file, line, encoded.rendered)
        elif isinstance(error, Dropped):
            block.drop(file, line, error.reason)
        elif not isinstance(error, BadRow):
            raise row_error(self.place(file, line), error)
        elif self.encoder.config.skips_bad_rows:
            block.skip(file, line, error)
            return
        else:
            raise row_error(self.place(file, line), error, SKIP_BAD_ROWS)
        block.remarks.add(encoded.remarks, file, line)

    def _check(self, block: Block, row: Row, shape: str) -> None:
        block.image_files += file_stamps(row)
        kind = kind_of(row)
        if kind != self.kind and not (isinstance(row, Document) and self.options.whole_text):
            remedy = ""
            if (self.kind, kind) == ("text", "chats"):
                remedy = "To mix text and chats, set `objective=sft`."
            raise BadRow(f"its shape is {shape}, but the rows before it are {self.kind}", remedy)
        # The first rows needed no template, and it is too late to give the tokenizer one.
        if kind == "chats" and not self.encoder.tokenizer.chat_template:
            raise BadRow("it is a chat, and the model has no chat template", "Set `chat_template=plain`.")
        block.shapes[shape] += 1


def build_blocks(task: TokenizeTask, label: str) -> Iterator[Block]:
    """Yield a source's blocks in order, showing progress."""
    with console.progress(f"Tokenizing {label}", None) as advance:
        for block in _blocks(task):
            advance(len(block.rows), "rows")
            yield block


def usable_cores() -> int:
    """Workers are forked, so that they start at once with the tokenizer loaded. That is safe on Linux only."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _blocks(task: TokenizeTask) -> Iterator[Block]:
    batches = _batches(task)
    cores = usable_cores()
    started = time.monotonic()
    for batch in batches:
        if cores > 1 and time.monotonic() - started >= SECONDS_ALONE:
            yield from _in_workers(task, chain([batch], batches), cores)
            return
        yield task.run(batch)


def _batches(task: TokenizeTask) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0

    def say(index: int, line: int, text: str) -> None:
        batch.append(Entry(index, line, Remark(FILE, text)))

    for index, file in enumerate(task.files):
        for line, value in read_file(file, task.finder.knows, partial(say, index)):
            batch.append(Entry(index, line, value))
            if isinstance(value, dict):
                size += row_weight(value) + sum(len(cell) for cell in value.values() if isinstance(cell, str | list))
            stops_here = isinstance(value, BadRow) and not task.encoder.config.skips_bad_rows
            if len(batch) >= _BLOCK_ROWS or size > _BLOCK_CHARACTERS or stops_here:
                yield batch
                batch = []
                size = 0
    if batch:
        yield batch


def _in_workers(task: TokenizeTask, batches: Iterator[list[Entry]], cores: int) -> Iterator[Block]:
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (task, os.getpid()))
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


_task: TokenizeTask


def _start_worker(task: TokenizeTask, parent: int) -> None:
    global _task
    _task = task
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
    return _task.run(batch)
