"""Files that a browser has sent."""

import hashlib
from pathlib import Path

from truetune.errors import InputError
from truetune.web.folders import Folders


def uploaded(folders: Folders, incoming: str) -> Path:
    """Return the file that Gradio has received. The browser gives its path, so any other is refused."""
    source = Path(incoming).resolve()
    if not source.is_relative_to(folders.incoming) or not source.is_file():
        raise InputError("That file was not uploaded here.")
    return source


def keep_upload(folders: Folders, incoming: str) -> str:
    """Move an upload to uploads/, and return its path. It never replaces other content, which a run may be reading."""
    source = uploaded(folders, incoming)
    name = source.name.lstrip(".") or "data"
    target = folders.writable("upload", f"uploads/{name}")
    if target.exists() and (not target.is_file() or _digest(target) != _digest(source)):
        target = folders.writable("upload", f"uploads/{_digest(source)[:8]}/{name}")
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
    return folders.short(target)


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
