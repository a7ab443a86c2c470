"""URLs of object storage, and the local copies that stand for them. Nothing here uses the network.

`s3://runs/one` has its copy in `storage/s3/runs/one` under the cache. The code works on the copy, as on any folder,
while messages and stored files name the URL. `truetune.storage` keeps the two alike.
"""

import os
import re
from pathlib import Path

from truetune.files import cache_dir

# One slash is enough, since `Path` drops the second. A scheme has two letters or more, unlike a Windows drive.
_URL = re.compile(r"\s*(?P<chain>(\w+::)*)(?P<scheme>[a-z][a-z0-9+.-]+):(?P<rest>[/\\].*)", re.IGNORECASE | re.DOTALL)
_PASSWORD = re.compile(r"(?<=/)[^/]*:[^?]*@")
_SIGNATURE = re.compile(r"\?[^/]*=.*", re.DOTALL)
# fsspec knows these too, but they cannot be listed, or they wrap another store, or they run code.
_NOT_STORES = {
    *("http", "https", "hf", "data", "dir", "generic", "reference", "dask", "jupyter", "jlab", "git", "pyscript"),
    *("zip", "tar", "libarchive", "cached", "blockcache", "filecache", "simplecache", "async_wrapper", "asyncwrapper"),
}

Name = str | os.PathLike[str]


def looks_like_url(name: Name) -> bool:
    """Return whether this is a URL of any kind, and so neither a local path nor a Hub id."""
    return bool(_URL.match(os.fspath(name)))


def why_not_storage(url: Name) -> str | None:
    """Say what keeps a URL from naming a place in object storage. None if it names one."""
    from fsspec import available_protocols, registry

    match = _URL.match(os.fspath(url))
    assert match
    scheme = match["scheme"].lower()
    parts = _parts(match["rest"])
    if match["chain"] or scheme in _NOT_STORES or scheme not in {*available_protocols(), *registry}:
        return "is a URL, and not of object storage, such as s3://BUCKET/NAME"
    if without_secrets(url) != os.fspath(url):
        return "is a URL with a password or a signature, which would be stored. Put credentials in the environment"
    if not parts or ".." in parts or (scheme == "file" and re.match("//[^/]", match["rest"])):
        return "is a URL that names no place by its whole path"
    return None


def without_secrets(url: Name) -> str:
    """Return a URL without its password and its signature."""
    return _SIGNATURE.sub("", _PASSWORD.sub("", os.fspath(url)))


def as_local(name: Name) -> str:
    """Return the path of a storage URL's local copy, which may not be there yet. Any other name stays as it is."""
    match = _URL.match(os.fspath(name))
    if not match or why_not_storage(name):
        return os.fspath(name)
    return str(copies_dir().joinpath(match["scheme"].lower(), *_parts(match["rest"])))


def as_url(name: Name) -> str:
    """Return the URL that a local copy stands for. Any other name stays as it is."""
    if not is_copy(name):
        return os.fspath(name)
    scheme, *parts = Path(name).relative_to(copies_dir()).parts
    return _prefix(scheme) + "/".join(parts)


def is_copy(name: Name) -> bool:
    """Return whether this path stands for a URL."""
    return os.fspath(name).startswith(f"{copies_dir()}{os.sep}")


def with_urls(text: str) -> str:
    """Put the URL in place of each local copy's path in a text."""
    if f"{os.sep}storage{os.sep}" not in text:
        return text
    copy = re.escape(f"{copies_dir()}{os.sep}") + r"([a-z][a-z0-9+.-]+)[/\\]"
    return re.sub(copy, lambda match: _prefix(match[1]), text)


def copies_dir() -> Path:
    """Return the folder of all local copies."""
    return cache_dir().resolve() / "storage"


def _parts(rest: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", rest) if part]


def _prefix(scheme: str) -> str:
    if scheme == "file":
        return "file:///"
    return f"{scheme}://"
