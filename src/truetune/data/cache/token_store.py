"""The token cache: one source's trees in flat files, written a block at a time and read through memory maps."""

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import TokenPath, Tree
from truetune.data.cache.token_columns import Schema, pack_columns, unpack_columns
from truetune.data.images.stored import pack_images, unpack_images
from truetune.data.rendering.renderer import Rendered
from truetune.data.schemas.ledger import Ledger
from truetune.data.sources.formats.readers import DataFile
from truetune.errors import check_version

VERSION = 5
KEPT, MALFORMED = "", "malformed"
_ROW = np.dtype(
    [
        ("file", "<i4"),
        ("line", "<i8"),
        ("reason", "<i4"),  # an index into the store's reasons; 0 is kept
        ("first_path", "<i8"),
        ("paths", "<i4"),
        ("size", "<i8"),
        ("trained", "<i8"),
        ("longest", "<i8"),
        ("truncated", "?"),
        ("typed_special", "?"),
        ("desirable", "i1"),  # -1: no label
        ("digest", "<u8"),
        ("prompt_digest", "<u8"),
        ("columns_digest", "<u8"),
        ("images", "<i4"),
        ("images_start", "<i8"),
        ("images_end", "<i8"),
    ]
)
_PATH = np.dtype([("start", "<i8"), ("length", "<i8"), ("branch", "i1"), ("schema", "<i4"), ("columns_start", "<i8")])
_ARRAYS = ("rows", "paths", "tokens", "trained", "images", "image_files", "columns")


def token_type(vocabulary: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary <= 2**16 else "<u4" if vocabulary <= 2**32 else "<i8")


@dataclass
class Block:
    """Consecutive rows, as a worker hands them over."""

    dtype: np.dtype[Any]
    rows: list[tuple[Any, ...]] = field(default_factory=list)
    paths: list[tuple[int, ...]] = field(default_factory=list)
    tokens: bytearray = field(default_factory=bytearray)
    trained: bytearray = field(default_factory=bytearray)
    columns: bytearray = field(default_factory=bytearray)
    images: bytearray = field(default_factory=bytearray)
    image_files: bytearray = field(default_factory=bytearray)
    schemas: list[Schema] = field(default_factory=list)  # of each path
    column_digests: list[int] = field(default_factory=list)  # of each path that has columns
    reasons: list[str] = field(default_factory=list)  # of each row
    skipped: list[tuple[int, int, str]] = field(default_factory=list)
    shapes: Counter[str] = field(default_factory=Counter)
    ledger: Ledger = field(default_factory=Ledger)
    stops: set[int] = field(default_factory=set)

    def keep(self, file: int, line: int, made: Rendered) -> None:
        tree, first_path, first_token = made.tree, len(self.paths), len(self.trained)
        first_column = len(self.columns)
        for path in tree.paths:
            self.paths.append((len(self.trained), len(path), path.branch, 0, len(self.columns)))
            schema, stored = pack_columns(path)
            self.schemas.append(schema)
            self.columns += stored
            if schema:
                self.column_digests.append(_digest(json.dumps(schema).encode() + stored))
            self.tokens += path.tokens.astype(self.dtype).tobytes()
            self.trained += path.trained.tobytes()
        label = -1 if tree.desirable is None else int(tree.desirable)
        tokens, trained = self.tokens[first_token * self.dtype.itemsize :], self.trained[first_token:]
        prompt = trained.find(1) * self.dtype.itemsize
        seen = b"".join(span.image.digest.to_bytes(8) for path in tree.paths for span in path.images)
        digest = _digest(tokens + trained + bytes([label + 1]) + seen)
        prompt_digest = _digest(tokens[:prompt] + seen) if prompt > self.dtype.itemsize else digest
        sizes, flags = (tree.size, trained.count(1), tree.longest), (made.truncated, bool(made.typed))
        images_start = len(self.images)
        self.images += pack_images(tree)
        digests = digest, prompt_digest, _digest(columns) if (columns := self.columns[first_column:]) else 0
        images = len(tree.images), images_start, len(self.images)
        self.rows.append((file, line, 0, first_path, len(tree.paths), *sizes, *flags, label, *digests, *images))
        self.reasons.append(KEPT)
        self.ledger.add_notes(made.notes, file, line)
        self.stops |= made.stops

    def drop(self, file: int, line: int, reason: str) -> None:
        self.rows.append((file, line, 0, len(self.paths), 0, 0, 0, 0, False, False, -1, 0, 0, 0, 0, 0, 0))
        self.reasons.append(reason)

    def column(self, name: str) -> NDArray[Any]:
        """One figure of each row."""
        return np.array(self.rows, dtype=_ROW)[name]


def _digest(data: bytes | bytearray) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little")


def write_store(folder: Path, blocks: Iterable[Block], dtype: np.dtype[Any], marker_ids: Iterable[int]) -> None:
    folder.mkdir()
    whole, reasons, fingerprint = Block(dtype), {KEPT: 0}, hashlib.sha256()
    markers, seen = np.array(sorted(marker_ids), dtype=np.int64), set()
    schemas: dict[Schema, int] = {}
    columns_fingerprint = hashlib.sha256()
    path_count = token_count = 0
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in _ARRAYS]
        for block in blocks:
            rows, paths = np.array(block.rows, dtype=_ROW), np.array(block.paths, dtype=_PATH)
            rows["reason"] = [reasons.setdefault(reason, len(reasons)) for reason in block.reasons]
            rows["first_path"] += path_count
            for edge in ("images_start", "images_end"):
                rows[edge] += files[_ARRAYS.index("images")].tell()
            paths["start"] += token_count
            paths["schema"] = [schemas.setdefault(schema, len(schemas)) for schema in block.schemas]
            paths["columns_start"] += files[-1].tell()
            path_count, token_count = path_count + len(paths), token_count + len(block.trained)
            contents: list[Any] = [rows.tobytes(), paths.tobytes(), block.tokens, block.trained]
            contents += [block.images, block.image_files, block.columns]
            for file, data in zip(files, contents, strict=True):
                file.write(data)
            columns_fingerprint.update(np.array(block.column_digests, "<u8").tobytes())
            fingerprint.update(rows["digest"][rows["reason"] == 0].tobytes())
            tokens = np.frombuffer(block.tokens, dtype)
            for some in np.array_split(tokens, len(tokens) // 2**22 + 1):
                seen.update(np.unique(some[np.isin(some, markers)]).tolist())
            whole.skipped += block.skipped
            whole.shapes += block.shapes
            whole.ledger.update(block.ledger)
            whole.stops |= block.stops
    facts = {
        "version": VERSION,
        "dtype": dtype.str,
        "fingerprint": fingerprint.hexdigest(),
        "columns_fingerprint": columns_fingerprint.hexdigest(),
        "schemas": list(schemas),
        "reasons": list(reasons),
        "skipped": whole.skipped,
        "shapes": whole.shapes,
        "ledger": whole.ledger.stored(),
        "stops": sorted(whole.stops),
        "markers": sorted(seen),
    }
    (folder / "store.json").write_text(json.dumps(facts))
    (folder / "checksum").write_text(_checksum(folder))


def _checksum(folder: Path) -> str:
    total = 0
    for path in sorted(folder.iterdir()):
        if path.name in (*_ARRAYS, "store.json"):
            with path.open("rb") as file:
                while block := file.read(2**22):
                    total = zlib.crc32(block, total)
    return f"crc32 {total:08x}"


def is_intact(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


class TokenStore:
    """Every row of one source, kept or not. As `Examples`, the kept ones."""

    def __init__(self, folder: Path, files: list[DataFile]) -> None:
        self.files = files
        self.facts = json.loads((folder / "store.json").read_bytes())
        check_version(f"The token cache {folder}", self.facts["version"], VERSION)
        self.rows, self.paths = _mapped(folder / "rows", _ROW), _mapped(folder / "paths", _PATH)
        self.tokens, self._trained = _mapped(folder / "tokens", self.facts["dtype"]), _mapped(folder / "trained", "?")
        self._columns, self._images = _mapped(folder / "columns", "u1"), _mapped(folder / "images", "u1")
        self.reasons = self.rows["reason"]
        self.kept = np.flatnonzero(self.reasons == 0)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Tree:
        row = self.rows[self.kept[index]]
        paths = tuple(self._path(*path) for path in self.paths[row["first_path"] :][: row["paths"]].tolist())
        tree = Tree(paths, None if row["desirable"] < 0 else bool(row["desirable"]))
        return unpack_images(tree, self._images[row["images_start"] : row["images_end"]])

    def _path(self, at: int, length: int, branch: int, schema: int, columns_start: int) -> TokenPath:
        path = TokenPath(self.tokens[at : at + length].astype(np.int64), self._trained[at : at + length].copy(), branch)
        return replace(path, columns=unpack_columns(path, self.facts["schemas"][schema], self._columns[columns_start:]))

    def row(self, index: int) -> int:
        return int(self.kept[index])

    def origin(self, index: int) -> str:
        return self.place(self.kept[index])

    def place(self, row: int) -> str:
        return self.files[self.rows["file"][row]].place(int(self.rows["line"][row]))

    def column(self, name: str) -> NDArray[Any]:
        """One figure of each kept row."""
        return self.rows[name][self.kept]

    def drop(self, which: NDArray[np.bool_], reason: str) -> None:
        """Leave out some kept rows, as if they had never been written. The cache's entry stays whole."""
        self.reasons = self.reasons.copy()
        self.reasons[self.kept[which]] = len(self.facts["reasons"])
        self.facts["reasons"].append(reason)
        self.kept = self.kept[~which]
        self.facts["fingerprint"] = hashlib.sha256(self.column("digest").tobytes()).hexdigest()

    def documents(self) -> tuple[Any, NDArray[np.int64]]:
        """Of text: the kept rows' tokens end to end, and where each row starts in them."""
        if len(self.kept) == len(self.paths):
            return self.tokens, self.paths["start"]
        paths = self.paths[self.column("first_path")]
        joined = _Joined(self.tokens, paths["start"], np.concatenate([[0], np.cumsum(paths["length"])]))
        return joined, joined.edges[:-1]

    def dropped(self) -> dict[str, tuple[int, str]]:
        """For each reason: how many rows, and where the first is."""
        codes, firsts, counts = np.unique(self.reasons, return_index=True, return_counts=True)
        return {
            self.facts["reasons"][code]: (int(count), self.place(first))
            for code, first, count in zip(codes, firsts, counts, strict=True)
            if code
        }

    def remarks(self, source: str) -> list[str]:
        """What was not used, or was guessed."""
        return Ledger(self.facts["ledger"]).lines(source, lambda file, line: self.files[file].place(line))

    def skipped(self) -> list[dict[str, Any]]:
        return [
            {"file": self.files[file].name, "line": line, "cause": cause} for file, line, cause in self.facts["skipped"]
        ]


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


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
