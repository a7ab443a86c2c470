"""A model as a zip file, made while it is sent, so that it takes no room on disk."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import quote

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, Response, StreamingResponse

from truetune.errors import InputError
from truetune.exporting import hub
from truetune.model.weights import checksums
from truetune.notices import recorded_notices
from truetune.web.folders import Folders

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CHUNK = 1 << 20


def add_route(app: FastAPI, folders: Folders) -> None:
    """Serve the workspace's models at /download/FOLDER."""

    @app.get("/download/{name:path}")
    def download(name: str, made: str | None = None) -> Response:
        try:
            folder = folders.writable("download", name)
        except InputError as error:
            return PlainTextResponse(str(error), 403)
        if not _weight_files(folder):
            return PlainTextResponse("There is no model there.", 404)
        if made not in (None, weights_stamp(folder)):
            return PlainTextResponse("That folder holds other weights now. Press Export again.", 409)
        try:
            with recorded_notices():  # an edited config is the user's own doing
                checksums.verify(folder)
        except InputError as error:
            return PlainTextResponse(folders.short(str(error)), 409)
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(folder.name, safe='')}.zip"}
        return StreamingResponse(_zipped(folder), media_type="application/zip", headers=headers)


def address(relative_folder: str, stamp: str) -> str:
    """Return a link that works only while the folder's weights have that stamp, so it never gives another model."""
    return f"/download/{quote(relative_folder)}?made={stamp}"


def weights_stamp(folder: Path) -> str:
    """Return a word that changes when a file of weights is written, replaced or removed."""
    return _stamp(folder, _weight_files(folder))


def files_stamp(folder: Path) -> str:
    """Return a word that changes when any of the model's files does."""
    return _stamp(folder, hub.shareable_files(folder))


def _weight_files(folder: Path) -> list[str]:
    return [name for name in hub.shareable_files(folder) if name.endswith((".safetensors", ".gguf"))]


def _stamp(folder: Path, names: list[str]) -> str:
    stats = {name: (folder / name).stat() for name in names}
    described = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    return hashlib.sha256(described.encode()).hexdigest()[:16]


class _Outlet(io.RawIOBase):
    """Holds what the archive has written until it is sent."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: "ReadableBuffer") -> int:
        part = bytes(data)
        self._parts.append(part)
        return len(part)

    def take(self) -> bytes:
        written = b"".join(self._parts)
        self._parts = []
        return written


def _zipped(folder: Path) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for name in hub.shareable_files(folder):
            entry = zipfile.ZipInfo.from_file(folder / name, f"{folder.name}/{name}", strict_timestamps=False)
            with _opened(folder / name) as source, archive.open(entry, "w") as target:
                while chunk := source.read(_CHUNK):
                    target.write(chunk)
                    yield outlet.take()
    yield outlet.take()


def _opened(file: Path) -> IO[bytes]:
    """Open a file as a push would send it, with no path of this machine in it."""
    content = hub.shared_content(file)
    if isinstance(content, bytes):
        return io.BytesIO(content)
    return content.open("rb")
