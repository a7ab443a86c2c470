"""A model as a zip file, made while it is sent, so that it takes no room on disk."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi.responses import PlainTextResponse, Response, StreamingResponse

from truetune.errors import InputError
from truetune.exporting.hub import shareable_files
from truetune.web.folders import Folders

_CHUNK = 1 << 20


def add_route(app: Any, folders: Folders) -> None:
    @app.get("/download/{name:path}")
    def download(name: str, made: str | None = None) -> Response:
        try:
            folder = folders.writable("download", name)
        except InputError as error:
            return PlainTextResponse(str(error), 403)
        names = shareable_files(folder)
        if not any(name.endswith((".safetensors", ".gguf")) for name in names):
            return PlainTextResponse("There is no model there.", 404)
        if made not in (None, stamp(folder)):
            return PlainTextResponse("That folder holds other files now. Press Export again.", 409)
        headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(folder.name, safe='')}.zip"}
        return StreamingResponse(_zipped(folder, names), media_type="application/zip", headers=headers)


def address(relative_folder: str, made: str) -> str:
    """It works for as long as the folder has the stamp `made`, so an old link never gives another model."""
    return f"/download/{quote(relative_folder)}?made={made}"


def stamp(folder: Path) -> str:
    """Changes when any of the model's files is written, replaced or removed."""
    found = ((name, (folder / name).stat()) for name in shareable_files(folder))
    return hashlib.sha256(repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in found]).encode()).hexdigest()[
        :16
    ]


class _Outlet(io.RawIOBase):
    """Holds what the archive has written until it is sent."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(self._parts[-1])

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def _zipped(folder: Path, names: list[str]) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for name in names:
            entry = zipfile.ZipInfo.from_file(folder / name, f"{folder.name}/{name}", strict_timestamps=False)
            with (folder / name).open("rb") as source, archive.open(entry, "w") as target:
                while chunk := source.read(_CHUNK):
                    target.write(chunk)
                    yield outlet.take()
    yield outlet.take()
