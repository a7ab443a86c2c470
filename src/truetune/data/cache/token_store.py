"""The token cache: one source's trees in flat files, written a block at a time and read through memory maps."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

from truetune.core.tree import TokenPath, Tree
from truetune.data.cache.token_columns import Schema, pack_columns, unpack_columns
from truetune.data.images.stored import pack_images, unpack_images
from truetune.data.rendering.renderer import Rendered
from truetune.data.schemas.remarks import RemarkCounts
from truetune.data.schemas.rows import BadRow, Reason
from truetune.data.sources.formats.readers import DataFile
from truetune.errors import check_version

VERSION = 8
KEPT = Reason("")
MALFORMED = Reason("malformed")
SkippedRow = dict[str, Any]  # a line of skipped.jsonl: file, line and cause

_ARRAYS = ("rows", "paths", "tokens", "trained", "images", "image_files", "columns")
_READ_SIZE = 2**22


class RowRecord(NamedTuple):
    """A row of the store's index. The defaults are those of a row that is not kept."""

    file: int
    line: int
    first_path: int
    reason: int = 0  # an index into the store's reasons; 0 is kept
    paths: int = 0
    size: int = 0
    trained: int = 0
    longest: int = 0
    truncated: bool = False
    typed_special: bool = False
    desirable: int = -1  # -1: it is not said
    label: int = -1  # an index into the store's labels, if it has one
    digest: int = 0
    prompt_digest: int = 0
    columns_digest: int = 0
    images: int = 0
    images_start: int = 0
    images_end: int = 0


class PathRecord(NamedTuple):
    """Where one path's tokens and columns lie in the store's files."""

    start: int
    length: int
    branch: int
    schema: int  # an index into the store's schemas of columns
    columns_start: int


_NARROW = {"file": "<i4", "reason": "<i4", "paths": "<i4", "images": "<i4", "label": "<i4", "schema": "<i4"}
_NARROW |= {"truncated": "?", "typed_special": "?", "desirable": "i1", "branch": "i1"}
_NARROW |= dict.fromkeys(("digest", "prompt_digest", "columns_digest"), "<u8")
_ROW = np.dtype([(name, _NARROW.get(name, "<i8")) for name in RowRecord._fields])
_PATH = np.dtype([(name, _NARROW.get(name, "<i8")) for name in PathRecord._fields])


class Facts(TypedDict):
    """The contents of store.json."""

    version: int
    dtype: str
    fingerprint: str
    columns_fingerprint: str
    schemas: list[Schema]
    reasons: list[Reason]
    skipped: list[tuple[int, int, str]]  # file, line and cause
    skipped_remedy: str  # of the first
    shapes: dict[str, int]
    remarks: list[list[Any]]
    stops: list[int]
    system_texts: list[str]  # two at most, which tells whether the chats share one
    markers: list[int]
    labels: list[str]


class DroppedRows(NamedTuple):
    """How many rows were dropped for one reason, and where the first is."""

    rows: int
    first: str  # its place


def token_type(vocabulary: int) -> np.dtype[Any]:
    """Return the narrowest type that holds the ids."""
    if vocabulary <= 2**16:
        return np.dtype("<u2")
    return np.dtype("<u4" if vocabulary <= 2**32 else "<i8")


@dataclass
class Block:
    """Consecutive rows, as a worker hands them over. Offsets count from the block's start."""

    dtype: np.dtype[Any]
    rows: list[RowRecord] = field(default_factory=list)
    paths: list[PathRecord] = field(default_factory=list)
    tokens: bytearray = field(default_factory=bytearray)
    trained: bytearray = field(default_factory=bytearray)
    columns: bytearray = field(default_factory=bytearray)
    images: bytearray = field(default_factory=bytearray)
    image_files: bytearray = field(default_factory=bytearray)
    schemas: list[Schema] = field(default_factory=list)  # of each path
    column_digests: list[int] = field(default_factory=list)  # of each path that has columns
    reasons: list[Reason] = field(default_factory=list)  # of each row
    labels: dict[int, str] = field(default_factory=dict)  # by the place of each row that has one
    skipped: list[tuple[int, int, str]] = field(default_factory=list)
    skipped_remedy: str = ""
    shapes: Counter[str] = field(default_factory=Counter)
    remarks: RemarkCounts = field(default_factory=RemarkCounts)
    stops: set[int] = field(default_factory=set)
    system_texts: set[str] = field(default_factory=set)

    def keep(self, file: int, line: int, rendered: Rendered) -> None:
        tree = rendered.tree
        first_path = len(self.paths)
        first_token = len(self.trained)
        first_column = len(self.columns)
        images_start = len(self.images)
        for path in tree.paths:
            self._add_path(path)
        self.images += pack_images(tree)
        trained = self.trained[first_token:]
        columns = self.columns[first_column:]
        label = -1 if tree.desirable is None else int(tree.desirable)
        digest, prompt_digest = self._digests(tree, first_token, label)
        record = RowRecord(
            file,
            line,
            first_path,
            paths=len(tree.paths),
            size=tree.size,
            trained=trained.count(1),
            longest=tree.longest,
            truncated=rendered.truncated,
            typed_special=bool(rendered.typed),
            desirable=label,
            digest=digest,
            prompt_digest=prompt_digest,
            columns_digest=_digest(columns) if columns else 0,
            images=len(tree.images),
            images_start=images_start,
            images_end=len(self.images),
        )
        if tree.label is not None:
            self.labels[len(self.rows)] = tree.label
        self.rows.append(record)
        self.reasons.append(KEPT)
        self.stops |= rendered.stops
        self.system_texts |= rendered.system_texts

    def drop(self, file: int, line: int, reason: Reason) -> None:
        self.rows.append(RowRecord(file, line, len(self.paths)))
        self.reasons.append(reason)

    def skip(self, file: int, line: int, error: BadRow) -> None:
        self.drop(file, line, MALFORMED)
        if not self.skipped:
            self.skipped_remedy = error.remedy
        self.skipped.append((file, line, str(error)))

    def _add_path(self, path: TokenPath) -> None:
        self.paths.append(PathRecord(len(self.trained), len(path), path.branch, 0, len(self.columns)))
        schema, stored = pack_columns(path)
        self.schemas.append(schema)
        self.columns += stored
        if schema:
            self.column_digests.append(_digest(json.dumps(schema).encode() + stored))
        self.tokens += path.tokens.astype(self.dtype).tobytes()
        self.trained += path.trained.tobytes()

    def _digests(self, tree: Tree, first_token: int, label: int) -> tuple[int, int]:
        """Return those of the last tree and of its prompt. Runs keep fingerprints that are made of them."""
        width = self.dtype.itemsize
        tokens = self.tokens[first_token * width :]
        trained = self.trained[first_token:]
        images = b"".join(span.image.digest.to_bytes(8) for path in tree.paths for span in path.images)
        digest = _digest(tokens + trained + bytes([label + 1]) + images)
        prompt_length = trained.find(1)
        if prompt_length <= 1:
            return digest, digest
        return digest, _digest(tokens[: prompt_length * width] + images)


def _digest(data: bytes | bytearray) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little")


def write_store(folder: Path, blocks: Iterable[Block], dtype: np.dtype[Any], marker_ids: Iterable[int]) -> None:
    """Write `blocks` into a new folder. Those of `marker_ids` that occur are listed among its facts."""
    folder.mkdir()
    with ExitStack() as stack:
        writer = _Writer({name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}, dtype, marker_ids)
        for block in blocks:
            writer.add(block)
    (folder / "store.json").write_text(json.dumps(writer.facts()))
    (folder / "checksum").write_text(_checksum(folder))


class _Writer:
    def __init__(self, files: dict[str, IO[bytes]], dtype: np.dtype[Any], marker_ids: Iterable[int]) -> None:
        self._files = files
        self._markers = np.array(sorted(marker_ids), dtype=np.int64)
        self._seen_markers: set[int] = set()
        self._totals = Block(dtype)
        self._reasons = {KEPT: 0}
        self._schemas: dict[Schema, int] = {}
        self._labels: dict[str, int] = {}
        self._fingerprint = hashlib.sha256()
        self._columns_fingerprint = hashlib.sha256()

    def add(self, block: Block) -> None:
        files = self._files
        rows = np.array(block.rows, dtype=_ROW)
        rows["reason"] = [self._reasons.setdefault(reason, len(self._reasons)) for reason in block.reasons]
        for place, label in block.labels.items():
            rows["label"][place] = self._labels.setdefault(label, len(self._labels))
        rows["first_path"] += files["paths"].tell() // _PATH.itemsize
        rows["images_start"] += files["images"].tell()
        rows["images_end"] += files["images"].tell()
        paths = np.array(block.paths, dtype=_PATH)
        paths["start"] += files["trained"].tell()
        paths["schema"] = [self._schemas.setdefault(schema, len(self._schemas)) for schema in block.schemas]
        paths["columns_start"] += files["columns"].tell()
        files["rows"].write(rows.tobytes())
        files["paths"].write(paths.tobytes())
        for name in ("tokens", "trained", "images", "image_files", "columns"):
            files[name].write(getattr(block, name))
        self._fingerprint.update(rows["digest"][rows["reason"] == 0].tobytes())
        self._columns_fingerprint.update(np.array(block.column_digests, "<u8").tobytes())
        self._count(block)

    def facts(self) -> Facts:
        totals = self._totals
        return Facts(
            version=VERSION,
            dtype=totals.dtype.str,
            fingerprint=self._fingerprint.hexdigest(),
            columns_fingerprint=self._columns_fingerprint.hexdigest(),
            schemas=list(self._schemas),
            reasons=list(self._reasons),
            skipped=totals.skipped,
            skipped_remedy=totals.skipped_remedy,
            shapes=totals.shapes,
            remarks=totals.remarks.stored(),
            stops=sorted(totals.stops),
            system_texts=sorted(totals.system_texts),
            markers=sorted(self._seen_markers),
            labels=list(self._labels),
        )

    def _count(self, block: Block) -> None:
        totals = self._totals
        tokens = np.frombuffer(block.tokens, totals.dtype)
        for some in np.array_split(tokens, len(tokens) // _READ_SIZE + 1):
            self._seen_markers.update(np.unique(some[np.isin(some, self._markers)]).tolist())
        if not totals.skipped:
            totals.skipped_remedy = block.skipped_remedy
        totals.skipped += block.skipped
        totals.shapes += block.shapes
        totals.remarks.update(block.remarks)
        totals.stops |= block.stops
        totals.system_texts = set(sorted(totals.system_texts | block.system_texts)[:2])


def _checksum(folder: Path) -> str:
    total = 0
    for name in (*_ARRAYS, "store.json"):
        with (folder / name).open("rb") as file:
            while block := file.read(_READ_SIZE):
                total = zlib.crc32(block, total)
    return f"crc32 {total:08x}"


def is_intact(folder: Path) -> bool:
    """Return whether a store's files match their checksum."""
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


class TokenStore:
    """Every row of one source, kept or not. As `Examples`, the kept ones."""

    def __init__(self, folder: Path, files: list[DataFile]) -> None:
        self.files = files
        self.facts: Facts = json.loads((folder / "store.json").read_bytes())
        check_version(f"The token cache {folder}", self.facts["version"], VERSION)
        self.rows = _mapped(folder / "rows", _ROW)
        self.paths = _mapped(folder / "paths", _PATH)
        self.tokens = _mapped(folder / "tokens", self.facts["dtype"])
        self._trained = _mapped(folder / "trained", "?")
        self._columns = _mapped(folder / "columns", "u1")
        self._images = _mapped(folder / "images", "u1")
        self._reasons = [Reason(*reason) for reason in self.facts["reasons"]]
        self._reason_codes = self.rows["reason"]
        self.kept = np.flatnonzero(self._reason_codes == 0)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Tree:
        row = self.rows[self.kept[index]]
        records = self.paths[row["first_path"] :][: row["paths"]].tolist()
        paths = tuple(self._path(PathRecord(*record)) for record in records)
        desirable = None if row["desirable"] < 0 else bool(row["desirable"])
        if row["label"] < 0:
            label = None
        else:
            label = self.facts["labels"][row["label"]]
        tree = Tree(paths, desirable, label=label)
        return unpack_images(tree, self._images[row["images_start"] : row["images_end"]])

    def _path(self, record: PathRecord) -> TokenPath:
        span = slice(record.start, record.start + record.length)
        path = TokenPath(self.tokens[span].astype(np.int64), self._trained[span].copy(), record.branch)
        columns = unpack_columns(path, self.facts["schemas"][record.schema], self._columns[record.columns_start :])
        return replace(path, columns=columns)

    def row(self, index: int) -> int:
        return int(self.kept[index])

    def origin(self, index: int) -> str:
        return self.place(self.kept[index])

    def place(self, row: int) -> str:
        return self.files[self.rows["file"][row]].place(int(self.rows["line"][row]))

    def column(self, name: str) -> NDArray[Any]:
        """Return one field of `RowRecord` for each kept row."""
        return self.rows[name][self.kept]

    def reasons(self) -> Iterable[Reason]:
        """Yield each row's, which is `KEPT` for most."""
        return (self._reasons[code] for code in self._reason_codes)

    def drop(self, which: NDArray[np.bool_], reason: Reason) -> None:
        """Leave out some kept rows, as if they had never been written. The cache's entry stays whole."""
        self._reason_codes = self._reason_codes.copy()
        self._reason_codes[self.kept[which]] = len(self._reasons)
        self._reasons.append(reason)
        self.kept = self.kept[~which]
        self.facts["fingerprint"] = hashlib.sha256(self.column("digest").tobytes()).hexdigest()

    def documents(self) -> tuple[Any, NDArray[np.int64]]:
        """Return the kept rows' tokens end to end, and where each row starts in them."""
        if len(self.kept) == len(self.paths):
            return self.tokens, self.paths["start"]
        paths = self.paths[self.column("first_path")]
        joined = _Joined(self.tokens, paths["start"], np.concatenate([[0], np.cumsum(paths["length"])]))
        return joined, joined.edges[:-1]

    def dropped(self) -> dict[Reason, DroppedRows]:
        codes, firsts, counts = np.unique(self._reason_codes, return_index=True, return_counts=True)
        return {
            self._reasons[code]: DroppedRows(int(count), self.place(first))
            for code, first, count in zip(codes, firsts, counts, strict=True)
            if code
        }

    def remarks(self) -> RemarkCounts:
        """Return what was not used, or was guessed."""
        return RemarkCounts(self.facts["remarks"])

    def skipped(self) -> list[SkippedRow]:
        skipped = self.facts["skipped"]
        return [{"file": self.files[file].name, "line": line, "cause": cause} for file, line, cause in skipped]


@dataclass(frozen=True, eq=False)
class _Joined:
    """Pieces of `tokens`, read by slices as one array. Piece i is at `places[i]` there, and at `edges[i]` here."""

    tokens: NDArray[Any]
    places: NDArray[np.int64]
    edges: NDArray[np.int64]

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, span: slice) -> NDArray[Any]:
        offsets = np.arange(*span.indices(len(self)))
        pieces = self.edges.searchsorted(offsets, "right") - 1
        return self.tokens[self.places[pieces] + offsets - self.edges[pieces]]


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    if not path.stat().st_size:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
