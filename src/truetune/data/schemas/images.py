"""Images in a row: TRL's, LLaMA-Factory's and OpenAI's forms.

They are taken out before the row's shape is read. Each leaves a mark in the text, so messages stay strings.
"""

import base64
import io
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from truetune.data.schemas.messages import read_messages
from truetune.data.schemas.remarks import COLUMN, note, unused
from truetune.data.schemas.rows import BadRow, Chat, Message, Pair, Row, describe, tidy
from truetune.data.schemas.strict_json import embedded

ImageSource = str | bytes  # a file's absolute path, or its contents
_EDGE = f"x{secrets.token_hex(8)}"  # drawn anew in each process, so no text can hold it
MARK = _EDGE * 2  # where an image stands in a message's text
COLUMNS = ("images", "image")
_OF_A_PART = re.compile(rf"{_EDGE}(\d*){_EDGE}")  # with a number: an image that its part carried
_ANY_PLACE = re.compile(f"{_OF_A_PART.pattern}|<image>")
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "bytes")
_IMAGE_NAME = re.compile(r"\Adata:|\.(png|jpe?g|webp|gif|bmp|tiff?|avif|ppm)(\?.*)?\Z", re.IGNORECASE)
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


@dataclass
class RowImages:
    """One row's images: `take` them out of its columns, and `put_back` once its shape is read."""

    folder: Path  # that relative paths start from
    typed_marks: bool = True  # whether `<image>` in a message stands for an image
    seen: bool = True  # whether the model takes images. If not, a lone path that no message refers to is a plain column
    column: str = ""
    listed: Any = None  # the column's value
    carried: list[ImageSource] = field(default_factory=list)
    has_parts: bool = False

    def take(self, value: dict[str, Any], columns: tuple[str, ...], knows: Callable[[str], bool]) -> dict[str, Any]:
        """Return the row without its image column, and with a mark in place of each image part."""
        rest = {}
        for name, cell in value.items():
            if tidy(name) in columns and _holds_images(cell, named=columns != COLUMNS):
                self._take_column(name, cell)
            elif _may_hold_parts(cell) and knows(name):
                rest[name] = _with_parts_changed(cell, self._mark)
            else:
                rest[name] = cell
        return rest

    def _take_column(self, name: str, cell: object) -> None:
        if self.listed and cell:
            raise BadRow(f"it has both `{self.column}` and `{name}`", "Choose one with `columns=images=NAME`.")
        if not self.listed:
            self.column = name
            self.listed = cell

    def put_back(self, row: Row) -> Any:
        """Return the same kind of row, with its images."""
        if not (self.column or self.has_parts):
            return row
        if isinstance(row, Pair):
            return replace(row, chosen=self._chat(row.chosen), rejected=self._chat(row.rejected))
        if isinstance(row, Chat):
            return self._chat(row)
        if self.listed and not isinstance(self.listed, str):
            raise BadRow(f"it has `{self.column}`, which only chats and prompts can have")
        if self.listed:
            unused(COLUMN, [self.column])
        return row

    def _sources(self) -> list[ImageSource]:
        listed = self.listed or []
        if isinstance(listed, str) and listed.startswith("["):
            listed = embedded(listed, f"`{self.column}`")
        if not isinstance(listed, list):
            listed = [listed]
        return [source_of(each, self.folder) for each in listed]

    def _mark(self, part: dict[str, Any]) -> dict[str, Any]:
        self.has_parts = True
        keys = dict(part)
        if isinstance(part.get("image_url"), dict):
            keys |= part["image_url"]
        unused("image part key", (key for key in keys if keys[key] and key not in ("type", *_SOURCE_KEYS)))
        if not any(part.get(key) for key in _SOURCE_KEYS):
            return {"type": "text", "text": MARK}
        source = source_of(part, self.folder)
        if source not in self.carried:  # a pair may repeat its prompt
            self.carried.append(source)
        return {"type": "text", "text": f"{_EDGE}{self.carried.index(source)}{_EDGE}"}

    def _chat(self, chat: Chat) -> Chat:
        messages = list(chat.messages)
        place = _ANY_PLACE if self.typed_marks else _OF_A_PART
        # Each place's role, and the number of the image that its part carried, or "" for the column's next.
        places = [(m["role"], number) for m in messages for number in place.findall(m["content"])]
        if not places and not self.seen and isinstance(self.listed, str) and tidy(self.column) == "image":
            unused(COLUMN, [self.column])
            return chat
        listed = self._sources()
        if not places and not listed:
            return chat
        if not places:  # as in TRL, they go before the first question
            first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
            if first is None:
                raise BadRow(f"it has `{self.column}`, and no message of the user's to put them in")
            messages[first] = messages[first] | {"content": MARK * len(listed) + messages[first]["content"]}
            note("no message marks where the images go, so they are put before the first question")
            places = [("user", "")] * len(listed)
        if any(role == "assistant" for role, _ in places):
            raise BadRow("an assistant's message has an image, which no model can be trained to write")
        wanted = sum(not number for _, number in places)
        if wanted != len(listed) and (wanted or not {*listed} <= {*self.carried}):
            column = self.column or COLUMNS[0]
            raise BadRow(f"its messages have {wanted} places for an image, and `{column}` has {len(listed)}")
        waiting = iter(listed)
        images = tuple(self.carried[int(number)] if number else next(waiting) for _, number in places)
        messages = [message | {"content": place.sub(MARK, message["content"])} for message in messages]
        return replace(chat, messages=messages, images=images, bare_prompt=False)


def chat_with_images(messages: Sequence[Mapping[str, object]]) -> Chat:
    """Read a conversation whose image parts carry a path, a data URL, bytes or a PIL image. `<image>` stays text."""
    images = RowImages(Path(), typed_marks=False)
    row = images.take(portable({"messages": [dict(message) for message in messages]}), COLUMNS, lambda _: True)
    return images.put_back(Chat(read_messages(row["messages"], "messages")))


def images_of(row: Row) -> tuple[ImageSource, ...]:
    """Return a row's images. One that both sides of a pair have comes once."""
    if isinstance(row, Pair):
        return tuple(dict.fromkeys(row.chosen.images + row.rejected.images))
    if isinstance(row, Chat):
        return row.images
    return ()


def with_parts(message: Message) -> Message:
    """Return a message with marks in the form that the templates of vision models take."""
    parts: list[dict[str, str]] = []
    for at, text in enumerate(message["content"].split(MARK)):
        if at:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def source_of(value: object, folder: Path) -> ImageSource:
    """Return the path or the contents of an image in any of its forms. Relative paths start from `folder`."""
    while isinstance(value, dict):  # in Parquet, `path` only names the `bytes`
        value = next((value[key] for key in reversed(_SOURCE_KEYS) if value.get(key)), None)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow(f"an image is {describe(value)}, not a path, bytes or a data URL")
    if not value:
        raise BadRow("an image is empty, not a path, bytes or a data URL")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(";base64,")[2])
        except ValueError:
            raise BadRow("an image's data URL is not valid base64") from None
    if value.startswith("file:///"):
        return url2pathname(urlsplit(value).path)
    if _REMOTE.match(value):
        raise BadRow(f"the image {value:.200} is a remote URL, and none is fetched. Download it, and give its path")
    return str((folder / value).absolute())


def portable(row: object, column: str | None = None) -> Any:
    """Return a row from Python as JSON can hold it in any folder: images become data URLs, and paths absolute."""
    if isinstance(row, list) and _may_hold_parts(row):  # a prompt can be a list of messages
        return _with_parts_changed(row, _portable)
    if not isinstance(row, Mapping):
        return row
    columns = (tidy(column),) if column else COLUMNS
    changed = dict(row)
    for name, cell in row.items():
        if tidy(name) in columns and (not isinstance(cell, str) or _holds_images(cell, bool(column))):
            changed[name] = _portable(cell)
        elif isinstance(cell, list | dict) and _may_hold_parts(cell):
            changed[name] = _with_parts_changed(cell, _portable)
    return changed


def _portable(value: Any) -> Any:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O":
        return [_portable(each) for each in value]
    if isinstance(value, dict):
        return {key: _portable(item) if key in _SOURCE_KEYS else item for key, item in value.items()}
    if hasattr(value, "getexif"):  # a PIL image
        value = _file_contents(value)
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    is_path = isinstance(value, str) and value and not (value.startswith(("data:", "[")) or _REMOTE.match(value))
    if is_path or isinstance(value, Path):
        return str(Path(value).absolute())
    return value


def _file_contents(picture: Any) -> bytes:
    """Return a PIL image as a file that loses nothing."""
    from PIL.ImageOps import exif_transpose

    upright = exif_transpose(picture)
    if upright.mode in ("CMYK", "YCbCr", "HSV"):
        upright = upright.convert("RGB")
    file = io.BytesIO()
    upright.save(file, "TIFF" if upright.mode in ("I", "F") else "PNG", compress_level=1)
    return file.getvalue()


def _holds_images(cell: object, named: bool) -> bool:
    """Tell images from what else a column of this name can hold, such as a container's tag."""
    if isinstance(cell, str):
        return named or bool(_IMAGE_NAME.search(cell.rstrip('"]')))
    return cell is None or isinstance(cell, list | dict | bytes)


def _may_hold_parts(cell: object) -> bool:
    if isinstance(cell, str):  # as in a CSV file
        return cell.startswith("[{") and '"role"' in cell and "image" in cell
    if isinstance(cell, list):
        return bool(cell) and isinstance(cell[0], dict)
    return isinstance(cell, dict)


def _with_parts_changed(cell: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `change` to each image part of a list of messages, one message, or an object with `messages`."""
    if isinstance(cell, str):
        try:
            messages = embedded(cell, "")
        except BadRow:
            return cell
        if not isinstance(messages, list):
            return cell
        changed = _with_parts_changed(messages, change)
        return cell if changed == messages else changed
    if isinstance(cell, list):
        return [_with_parts_changed(each, change) if isinstance(each, dict) else each for each in cell]
    if isinstance(cell.get("messages"), list):
        return cell | {"messages": _with_parts_changed(cell["messages"], change)}
    parts = cell.get("content")
    if not isinstance(parts, list):
        return cell
    return cell | {"content": [change(part) if _is_image_part(part) else part for part in parts]}


def _is_image_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type"):
        return part["type"] in _PART_TYPES
    return any(part.get(key) for key in _PART_TYPES)
