"""Object storage, through fsspec. A URL is used by way of its local copy: see `truetune.urls`."""

from truetune.storage.copies import fetch, fetch_file, fetch_files, publish
from truetune.storage.objects import StorageError

__all__ = ["StorageError", "fetch", "fetch_file", "fetch_files", "publish"]
