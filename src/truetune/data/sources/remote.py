"""A Hub dataset's files: read in place a block at a time, or downloaded."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from truetune import console
from truetune.data.sources.formats.readers import DataFile
from truetune.errors import InputError, RunError, first_line

BLOCK_BYTES = 4 << 20
_CONNECTIONS = 8


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    name: str

    @property
    def url(self) -> str:
        return hf_hub_url(self.repository, self.name, repo_type="dataset", revision=self.commit)

    @cached_property
    def size(self) -> int:
        return get_hf_file_metadata(self.url).size or 0

    def download(self) -> Path:
        return Path(hf_hub_download(self.repository, self.name, repo_type="dataset", revision=self.commit))

    def as_data_file(self) -> DataFile:
        """What is downloaded already is read from the disk."""
        cached = try_to_load_from_cache(self.repository, self.name, revision=self.commit, repo_type="dataset")
        if isinstance(cached, str):
            return DataFile(Path(cached), f"{self.repository}/{self.name}")
        path = _HubPath(self.repository, self.name)
        path.remote = self
        return DataFile(path, f"{self.repository}/{self.name}")


class _HubPath(type(Path())):  # type: ignore[misc]
    """Has the file's name, and opens it over the network."""

    remote: HubFile

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(_Blocks(self.remote))


class _Blocks(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0 if whence == io.SEEK_SET else self._at if whence == io.SEEK_CUR else self._file.size)
        return self._at

    def readinto(self, buffer: Any) -> int:
        start = self._at - self._at % BLOCK_BYTES
        found = memoryview(_block(self._file, start))[self._at - start :][: len(buffer)]
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)


@lru_cache(8)  # a reader opens a file several times, and Parquet moves between its columns
def _block(file: HubFile, start: int) -> bytes:
    try:
        if (stop := min(start + BLOCK_BYTES, file.size)) <= start:
            return b""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        response = http_backoff("GET", file.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        content = response.content if response.status_code == 206 else response.content[start:stop]
        if len(content) != stop - start:
            raise OSError(f"it sent {len(content):,} bytes in place of {stop - start:,}")
        return content
    except Exception as error:  # the client has no common base for network faults
        raise RunError(f"{file.repository}/{file.name} cannot be read from the Hub: {first_line(error)}") from None


def downloaded(files: list[DataFile]) -> list[DataFile]:
    if not (missing := [file.path.remote for file in files if isinstance(file.path, _HubPath)]):
        return files
    pool, repository = ThreadPoolExecutor(_CONNECTIONS), missing[0].repository
    try:
        size, cache = sum(pool.map(lambda file: file.size, missing)), Path(constants.HF_HUB_CACHE).absolute()
        free = shutil.disk_usage(next(filter(Path.exists, (cache, *cache.parents)))).free
        if size > free:
            raise InputError(
                f"{repository} takes {_shown(size)}, and {cache} has {_shown(free)} free. Read it as it trains, with "
                "--streaming and --max_steps; or take a part, with --max_samples; or set HF_HOME to a larger disk."
            )
        console.say(f"Downloading {_shown(size)} of {repository} to {cache}. With --streaming, nothing is downloaded.")
        paths = {}
        with console.progress(f"Downloading {repository}", len(missing)) as advance:
            for file, path in zip(missing, pool.map(HubFile.download, missing), strict=True):
                paths[file] = path
                advance(1, "files")
    finally:
        pool.shutdown(cancel_futures=True)
    return [replace(file, path=paths[file.path.remote]) if isinstance(file.path, _HubPath) else file for file in files]


def _shown(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
