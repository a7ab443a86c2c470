"""A row's images in the token cache, and the files whose change makes that cache stale."""

import base64
import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from truetune.core.tree import Image, ImageSpan, TokenPath, Tree
from truetune.data.images.files import stamp
from truetune.data.images.processor import processor_of
from truetune.data.schemas.images import COLUMNS, images_of
from truetune.data.schemas.rows import Row

_ROW_WEIGHT = 2**17  # in characters of text that take as long, and as much memory


def pack_images(tree: Tree) -> bytes:
    """Return a line of JSON, then the bytes of each embedded image."""
    images = tree.images
    if not images:
        return b""
    listed = []
    embedded = []
    for image in images:
        if isinstance(image.source, bytes):
            embedded.append(image.source)
            listed.append([image.digest, image.size, len(image.source)])
        else:
            listed.append([image.digest, image.size, image.source])
    spans = [[[start, end, images.index(image)] for start, end, image in path.images] for path in tree.paths]
    return b"".join([json.dumps([listed, spans]).encode(), b"\n", *embedded])


def unpack_images(tree: Tree, stored: NDArray[np.uint8]) -> Tree:
    """Give a tree the images that `pack_images` took from it."""
    if not len(stored):
        return tree
    file = io.BytesIO(stored.tobytes())
    listed, spans = json.loads(file.readline())
    images = []
    for digest, (width, height), path_or_size in listed:
        if isinstance(path_or_size, int):
            source = file.read(path_or_size)
        else:
            source = path_or_size
        images.append(Image(digest, (width, height), source))
    paths = (
        replace(path, images=tuple(ImageSpan(start, end, images[at]) for start, end, at in own))
        for path, own in zip(tree.paths, spans, strict=True)
    )
    return replace(tree, paths=tuple(paths))


def images_as_text(path: TokenPath) -> str:
    """Return a path's images as text, for a checkpoint's JSON."""
    return base64.b64encode(pack_images(Tree((path,)))).decode()


def with_images_from_text(path: TokenPath, text: str) -> TokenPath:
    """Give a path the images that were packed as base64 text."""
    return unpack_images(Tree((path,)), np.frombuffer(base64.b64decode(text), np.uint8)).paths[0]


def file_stamps(row: Row) -> bytes:
    """Return a line for each image file that the row names, whether or not it is kept."""
    return b"".join(
        json.dumps([path, stamp(path)]).encode() + b"\n" for path in images_of(row) if isinstance(path, str)
    )


def files_unchanged(stamps: Path) -> bool:
    """Return whether each image file still has the stamp that was recorded."""
    with stamps.open("rb") as lines:
        return all(stamp(path) == before for path, before in map(json.loads, lines))


def cache_key(tokenizer: PreTrainedTokenizerBase, data_files: list[Path]) -> object:
    """Paths are relative to the data file, so for a model that takes images its place matters too."""
    processor = processor_of(tokenizer)
    return processor and [processor.identity, [str(file.absolute().parent) for file in data_files]]


def row_weight(value: dict[str, Any]) -> int:
    """Keeps blocks of rows with images small."""
    if not any(value.get(name) for name in COLUMNS):
        return 0
    return _ROW_WEIGHT
