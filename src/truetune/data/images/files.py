"""Reading and decoding one image."""

import hashlib
import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.data.schemas.images import ImageSource
from truetune.data.schemas.rows import BadRow
from truetune.errors import first_line, require

if TYPE_CHECKING:
    import PIL.Image

FOLDERS_VARIABLE = "TRUETUNE_IMAGE_FOLDERS"  # a JSON list; if it is set, images are read from these folders only
MOST_PIXELS = 80_000_000
MOST_BYTES = 256 << 20
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow gives others to outside programs
_folders: ContextVar[Sequence[Path] | None] = ContextVar("image_folders", default=None)


@contextmanager
def only_from(folders: Sequence[Path]) -> Iterator[None]:
    """Let this thread read images from these folders only, as `FOLDERS_VARIABLE` does for a process."""
    token = _folders.set(folders)
    try:
        yield
    finally:
        _folders.reset(token)


def name_of(source: ImageSource) -> str:
    """Name an image for a message."""
    if isinstance(source, str):
        return f"the image {source:.300}"
    return "an embedded image"


def stamp(path: str) -> list[int] | None:
    """Return what changes when the file does. None if it cannot be read."""
    try:
        status = _allowed(path).stat()
    except (OSError, ValueError, BadRow):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_mode]


def read_bytes(source: ImageSource) -> bytes:
    """Return an image's contents, or raise `BadRow`."""
    if isinstance(source, bytes):
        return source
    try:
        path = _allowed(source)
        size = path.stat().st_size
        if not path.is_file():
            raise BadRow(f"{name_of(source)} is not a file")
        if size > MOST_BYTES:
            raise BadRow(f"{name_of(source)} has {size >> 20:,} MiB; the limit is {MOST_BYTES >> 20}")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise BadRow(f"{name_of(source)} cannot be read: {getattr(error, 'strerror', None) or error}") from None


def digest_of(contents: bytes) -> int:
    """Return a 62-bit hash of an image's bytes."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:8]) >> 2


def decode(contents: bytes, name: str) -> "PIL.Image.Image":
    """Return a PIL image, turned as its EXIF data says."""
    pillow = require("PIL.Image", "vision", "An image")
    from PIL.ImageOps import exif_transpose

    too_large = BadRow(f"{name} has more than {MOST_PIXELS:,} pixels. Make it smaller")
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            image = pillow.open(io.BytesIO(contents), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if image.mode[0] in "IF":  # Pillow would clip its values at 255
            raise BadRow(f"{name} has more than 8 bits a pixel. Convert it to 8")
        image.load()
        return exif_transpose(image)
    except BadRow:
        raise
    except pillow.DecompressionBombError:
        raise too_large from None
    except pillow.UnidentifiedImageError:
        raise BadRow(f"{name} is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder fails in its own ways
        raise BadRow(f"{name} is damaged: {first_line(error)}") from None


def on_white(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Return a picture in RGB, as a page would show it. Dropping its transparency would leave black ink on black."""
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    pillow = require("PIL.Image", "vision", "An image")
    return pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def _allowed(path: str) -> Path:
    """Return the path to open, or refuse one that lies outside the folders which images may be read from."""
    folders = _folders.get()
    if folders is None and FOLDERS_VARIABLE in os.environ:
        folders = list(map(Path, json.loads(os.environ[FOLDERS_VARIABLE])))
    if folders is None:
        return Path(path)
    real = Path(os.path.realpath(path))
    below = [real.relative_to(folder).parts for folder in folders if real.is_relative_to(folder)]
    if all(any(part.startswith(".") for part in parts) for parts in below):
        raise BadRow(f"{name_of(path)} is hidden, or outside the folders of this page")
    return real
