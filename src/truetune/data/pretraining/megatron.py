"""Megatron's .bin and .idx pair: token ids back to back, and an index of sequences and documents."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from truetune.data.windows import Documents
from truetune.errors import InputError
from truetune.files import staged

MAGIC = b"MMIDIDX\x00\x00"
OLD_MAGIC = b"TNTIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16_VOCABULARY = 65500  # Megatron's own limit
_LONGEST_SEQUENCE = 2**31 - 1
_BLOCK = 1 << 16
_AGAIN = "Copy both files again, or tokenize the text again."


class _Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...


@dataclass(frozen=True, eq=False)
class _DocumentStarts:
    """Token offsets of documents, worked out from the mapped index on each read.

    Merged files can have a document index that ends early. Each sequence after its end counts as a document.
    """

    pointers: NDArray[np.int64]
    first_sequences: NDArray[np.int64]
    item_size: int
    token_count: int

    def __len__(self) -> int:
        return len(self.first_sequences) - 1 + len(self.pointers) - int(self.first_sequences[-1])

    def __getitem__(self, number: Any, /) -> Any:
        listed = np.minimum(number, len(self.first_sequences) - 1)
        sequence = self.first_sequences[listed] + (number - listed)
        offset = self.pointers[np.clip(sequence, 0, len(self.pointers) - 1)] // self.item_size
        return np.where(sequence < len(self.pointers), offset, self.token_count)


@dataclass(frozen=True)
class Pair:
    """A .bin and its .idx, mapped and checked."""

    documents: Documents
    digest: str  # of the sizes and of the blocks that were read
    checked_tokens: int


def file_names(prefix: str | Path) -> tuple[Path, Path]:
    """Return the .bin and .idx files of a prefix."""
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def open_pair(prefix: str | Path, vocab_size: int | None, budget: int) -> Pair:
    """Map a pair and check it, reading about `budget` tokens at most, in blocks spread over the file."""
    data, index = file_names(prefix)
    for file, other in ((data, index), (index, data)):
        if not file.is_file():
            raise InputError(f"{file} is missing. A Megatron data set is that file together with {other.name}.")
    try:
        dtype, sizes, pointers, first_sequences = _map_index(index)
        digest = hashlib.sha256(f"{dtype} {len(sizes)} {len(first_sequences)} {pointers[-1]}".encode())
        _check_index(index, len(sizes), len(first_sequences), dtype.itemsize, budget // 256, digest)
        _check_length(data, index, int(pointers[-1]) + int(sizes[-1]) * dtype.itemsize)
        tokens = np.memmap(data, dtype, "r").view(np.ndarray)
        starts = _DocumentStarts(pointers, first_sequences, dtype.itemsize, len(tokens))
        documents = Documents(tokens, starts, _Origin(Path(prefix).name), vocab_size=vocab_size)
        checked = _check_tokens(data, documents, budget, digest)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or prefix}: {error.strerror}.") from None
    return Pair(documents, digest.hexdigest(), checked)


@dataclass(frozen=True)
class _Origin:
    name: str

    def __call__(self, number: int) -> str:
        return f"{self.name} document {number + 1}"


def _map_index(index: Path) -> tuple[np.dtype[Any], NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(OLD_MAGIC):
        raise InputError(f"{index} is in Megatron's older lazy format. Preprocess again with --dataset-impl mmap.")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise InputError(f"{index} is not a Megatron index: it does not start with MMIDIDX.")
    if len(header) < _HEADER.size:
        raise InputError(f"{index} is truncated: it ends inside its header. {_AGAIN}")
    _, version, code, sequences, entries = _HEADER.unpack(header)
    if version != 1:
        raise InputError(f"{index} has format version {version}; only version 1 is known.")
    if code not in _DTYPES:
        if code in (6, 7):
            held = "floats"
        else:
            held = f"an unknown type (code {code})"
        raise InputError(f"{index} says that its .bin holds {held}, not token ids.")
    expected = _HEADER.size + 12 * sequences + 8 * entries
    found = index.stat().st_size
    if found not in (expected, expected + sequences):  # multimodal files add a byte for each sequence
        state = "truncated" if found < expected else "damaged"
        raise InputError(f"{index} is {state}: it has {found:,} bytes, and its header needs {expected:,}. {_AGAIN}")
    if not sequences or not entries:
        raise InputError(f"{index} lists no documents.")
    raw = np.memmap(index, np.uint8, "r").view(np.ndarray)[_HEADER.size : expected]
    sizes, pointers, documents = np.split(raw, [4 * sequences, 12 * sequences])
    return np.dtype(_DTYPES[code]), sizes.view("<i4"), pointers.view("<i8"), documents.view("<i8")


def _blocks(length: int, budget: int, block: int) -> list[tuple[int, int]]:
    """Ranges that cover `length`, or `budget` of it at even distances, with both ends."""
    if length <= max(budget, 2 * block):
        return [(start, min(start + block, length)) for start in range(0, length, block)]
    count = max(2, budget // block)
    return [(start, start + block) for start in ((length - block) * at // (count - 1) for at in range(count))]


def _read(file: Path, dtype: DTypeLike, base: int, start: int, stop: int) -> NDArray[Any]:
    """Items of the array at byte `base`. Not through the map, whose pages would count as this process's memory."""
    return np.fromfile(file, dtype, stop - start, offset=base + start * np.dtype(dtype).itemsize)


def _check_index(index: Path, sequences: int, entries: int, item_size: int, budget: int, digest: _Digest) -> None:
    damaged = InputError(f"{index} is damaged: its sizes, offsets and documents do not agree. {_AGAIN}")
    for start, stop in _blocks(sequences, budget, _BLOCK // 4):
        sizes = _read(index, "<i4", _HEADER.size, start, stop).astype(np.int64)
        pointers = _read(index, "<i8", _HEADER.size + 4 * sequences, start, min(stop + 1, sequences))
        if sizes.min() < 0 or (start == 0 and pointers[0] != 0):
            raise damaged
        if not np.array_equal(np.diff(pointers), sizes[: len(pointers) - 1] * item_size):
            raise damaged
        digest.update(sizes.tobytes())
    for start, stop in _blocks(entries, budget, _BLOCK // 4):
        firsts = _read(index, "<i8", _HEADER.size + 12 * sequences, start, min(stop + 1, entries))
        if (start == 0 and firsts[0] != 0) or (np.diff(firsts, append=sequences) < 0).any():
            raise damaged
        digest.update(firsts.tobytes())


def _check_length(data: Path, index: Path, expected: int) -> None:
    found = data.stat().st_size
    if found != expected:
        state = "does not match"
        if found < expected:
            state = "is truncated, or does not match"
        raise InputError(f"{data} {state} {index.name}: it has {found:,} bytes, not {expected:,}. {_AGAIN}")
    if not found:
        raise InputError(f"{data} holds no tokens.")


def _check_tokens(data: Path, documents: Documents, budget: int, digest: _Digest) -> int:
    """Check a sample of the tokens against the vocabulary, and return its size."""
    blocks = _blocks(len(documents.tokens), budget, _BLOCK)
    for start, stop in blocks:
        tokens = _read(data, documents.tokens.dtype, 0, start, stop)
        documents.check(tokens, start)
        digest.update(tokens.tobytes())
    return sum(stop - start for start, stop in blocks)


def write_pair(prefix: str | Path, documents: Iterable[NDArray[Any]], vocab_size: int) -> tuple[int, int]:
    """Write each document as one sequence, and return the numbers of documents and tokens.

    Nothing appears under `prefix` unless all of `documents` was written.
    """
    code = 8 if vocab_size < _UINT16_VOCABULARY else 4
    dtype = np.dtype(_DTYPES[code])
    data, index = file_names(prefix)
    with staged(index) as partial_index, staged(data) as partial_data:
        with partial_data.open("wb") as file:
            sizes = np.fromiter((_write_document(file, tokens, dtype) for tokens in documents), np.int64)
        with partial_index.open("wb") as file:
            file.write(_HEADER.pack(MAGIC, 1, code, len(sizes), len(sizes) + 1))
            file.write(sizes.astype("<i4").tobytes())
            file.write(((np.cumsum(sizes) - sizes) * dtype.itemsize).astype("<i8").tobytes())
            file.write(np.arange(len(sizes) + 1, dtype="<i8").tobytes())
    return len(sizes), int(sizes.sum())


def _write_document(file: IO[bytes], tokens: NDArray[Any], dtype: np.dtype[Any]) -> int:
    if len(tokens) > _LONGEST_SEQUENCE:
        raise InputError(f"A document has {len(tokens):,} tokens, more than Megatron's index can count. Split it.")
    stored = tokens.astype(dtype)
    if not np.array_equal(stored, tokens):
        raise InputError(f"Token id {tokens[stored != tokens][0]} does not fit the vocabulary's type, {dtype.name}.")
    file.write(stored.tobytes())
    return len(tokens)
