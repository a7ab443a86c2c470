"""Find a source's trees in the cache, or make them. The key is all that decides them, and no path or time."""

import hashlib
import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import tokenizers
import transformers
from filelock import FileLock, Timeout

from truetune import console
from truetune.data.cache import eviction
from truetune.data.cache.token_store import TokenStore, is_intact, token_type, write_store
from truetune.data.cache.tokenizing import TokenizeTask, build_blocks
from truetune.data.images.stored import cache_key, files_unchanged
from truetune.data.sources.formats.readers import format_named
from truetune.errors import InputError
from truetune.files import cache_dir, remove, staged


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = (
        backend.to_str()
        if backend is not None
        else (type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.init_kwargs)
    )
    return _digest([rules, tokenizer.special_tokens_map, tokenizer.encode("a"), tokenizer.chat_template])


def cached_store(job: TokenizeTask, label: str, choices: object) -> TokenStore:
    """`choices` are the tokenizer's digest and the settings that the job was made from."""
    try:
        contents = [(format_named(file.path), _file_digest(file.path), file.span) for file in job.files]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    images = cache_key(job.renderer.encoder.tokenizer, [file.path for file in job.files])
    key = _digest([contents, choices, images, vars(job.renderer.options), job.skip_bad_rows, _code_digest()])[:32]
    folder = cache_dir() / "tokens" / key
    eviction.limit()  # refuses a wrong one before any work
    try:
        if (held := _held(folder)) is None:
            with _turn_to_write(folder):
                if (held := _held(folder)) is None:
                    if folder.exists() and not is_intact(folder):
                        console.notice(f"The cached tokens of {label} fail their checksum, so they are made again.")
                    _write(folder, job, label)
                    held = eviction.hold(folder)
            eviction.trim()
    except OSError as error:
        advice = "Free some space (truetune cache --clear), or set TRUETUNE_CACHE to another folder"
        raise InputError(f"The token cache in {folder.parent} cannot be written: {error.strerror}. {advice}.") from None
    store = TokenStore(folder, job.files)
    weakref.finalize(store, held.close)
    return store


def _held(folder: Path) -> IO[bytes] | None:
    """Held first and checked then, so that it cannot be evicted in between."""
    try:
        held = eviction.hold(folder)
    except FileNotFoundError:
        return None
    if is_intact(folder) and files_unchanged(folder / "image_files"):
        return held
    held.close()
    return None


def _write(folder: Path, job: TokenizeTask, label: str) -> None:
    scratch = folder.with_suffix(".partial")  # has a fixed name, so that what a killed process left is cleared
    remove(scratch)
    try:
        dtype = token_type(job.renderer.options.vocabulary)
        write_store(scratch, build_blocks(job, label), dtype, job.renderer.encoder.marker_ids.values())
        (scratch / eviction.SOURCE).write_bytes(label.encode(errors="replace"))
        with staged(folder) as partial:
            scratch.rename(partial)
    finally:
        remove(scratch)


@contextmanager
def _turn_to_write(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=5)
    except Timeout:
        console.say("Waiting for another process that is tokenizing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@cache
def _code_digest() -> str:
    return _digest([list(map(_file_digest, code_files())), transformers.__version__, tokenizers.__version__])


def code_files() -> list[Path]:
    """The code that decides a store's contents. What the settings decide is in the key as values."""
    data = Path(__file__).parents[1]
    return sorted([*data.rglob("*.py"), data.parent / "core" / "tree.py", data.with_name("compat.py")])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
