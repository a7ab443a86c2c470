"""Find a source's trees in the cache, or make them. The key is all that decides them, and no path or time."""

import hashlib
import json
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import tokenizers
import transformers
from filelock import FileLock, Timeout
from transformers import PreTrainedTokenizerBase

from truetune import console
from truetune.data.cache import eviction
from truetune.data.cache.token_store import TokenStore, is_intact, write_store
from truetune.data.cache.tokenizing import TokenizeTask, build_blocks
from truetune.data.images.stored import cache_key, files_unchanged
from truetune.data.sources.formats.readers import format_named
from truetune.data.tokenizers.overrides import overridden_rules
from truetune.errors import InputError
from truetune.files import cache_dir, remove, staged
from truetune.notices import notice


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a hash of the rules by which the tokenizer encodes text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules: object
    if backend is None:
        rules = (type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.init_kwargs)
    else:
        rules = backend.to_str()
    return _digest([rules, tokenizer.special_tokens_map, tokenizer.encode("a"), tokenizer.chat_template])


def cached_store(task: TokenizeTask, label: str, prompting: object) -> TokenStore:
    """Return the source's trees. `prompting` stands for the tokenizer and the template's variables in the key."""
    folder = cache_dir() / "tokens" / _key(task, prompting)
    eviction.limit()  # refuses a wrong one before any work
    try:
        held = _held(folder) or _make(folder, task, label)
    except OSError as error:
        raise InputError(
            f"The token cache in {folder.parent} cannot be written: {error.strerror}. "
            "Free some space (truetune cache --clear), or set TRUETUNE_CACHE to another folder."
        ) from None
    store = TokenStore(folder, task.files)
    weakref.finalize(store, held.close)
    return store


def _key(task: TokenizeTask, prompting: object) -> str:
    try:
        contents = [
            (format_named(file.path), _file_digest(file.path), file.span, file.features, file.partition)
            for file in task.files
        ]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    images = cache_key(task.encoder.tokenizer, [file.path for file in task.files])
    overridden = overridden_rules(task.encoder.tokenizer)
    reading = [
        task.finder.choices,
        vars(task.options),
        task.encoder.config.skips_bad_rows,
        overridden and overridden.digest,
    ]
    return _digest([contents, prompting, reading, images, _code_digest()])[:32]


def _make(folder: Path, task: TokenizeTask, label: str) -> IO[bytes]:
    """Write the entry, unless another process has meanwhile, and hold it."""
    with _turn_to_write(folder):
        held = _held(folder)
        if held is None:
            if folder.exists() and not is_intact(folder):
                notice("cache_damaged", f"The cached tokens of {label} fail their checksum, so they are made again.")
            _write(folder, task, label)
            held = eviction.hold(folder)
    eviction.trim()
    return held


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


def _write(folder: Path, task: TokenizeTask, label: str) -> None:
    scratch = folder.with_suffix(".partial")  # has a fixed name, so that what a killed process left is cleared
    remove(scratch)
    try:
        write_store(scratch, build_blocks(task, label), task.dtype, task.encoder.text.marker_id_set)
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
    """Return the code that decides a store's contents. What the settings decide is in the key as values."""
    data = Path(__file__).parents[1]
    package = data.parent
    return sorted([*data.rglob("*.py"), package / "core" / "tree.py", package / "compat.py"])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
