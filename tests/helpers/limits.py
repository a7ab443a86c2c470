"""A cap on the memory that a block may add to this process."""

import threading
from contextlib import contextmanager

import psutil


@contextmanager
def memory_cap(megabytes):
    """It watches resident memory, since torch and tokenizers reserve far more addresses than they use."""
    process, ended = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not ended.wait(0.005):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    assert (max(seen) - seen[0]) / 1e6 < megabytes
