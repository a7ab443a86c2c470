"""Stream the rows of a JSON array, of JSON Lines, or of objects that follow one another."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from truetune.data.schemas import strict_json
from truetune.data.schemas.messages import is_message
from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.tables import Knows
from truetune.data.sources.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, check_decoded, open_text

_BLOCK = 2**20
_BLANK = " \t\n\ufeff\x1a\x1e"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|instances|items|train)"\s*:\s*(?=\[\s*\{)')
_SPREAD_OBJECT = re.compile(r'\{[ \t]*\n\s*"')


def read_json(file: IO[bytes], knows: Knows) -> Iterator[tuple[int, Any]]:
    """Yield each row's line, or its number in a one-line array, with its value or its error."""
    head = _head(file)
    first, _, rest = head.partition("\n")
    first = first.rstrip()
    object_follows = rest.lstrip().startswith("{")
    if object_follows and first.endswith("}"):
        wrapper = None
    else:
        wrapper = _WRAPPER.match(head)
    is_array = head.startswith("[") and not (object_follows and first.endswith("]"))
    with open_text(file) as stream:
        if _opens_a_chat(head, knows):  # each list is a row
            one_a_line = first.rstrip(", ").endswith("]")
            yield from _lines(stream) if one_a_line else _Values(stream, by_row=False).values()
        elif wrapper or is_array or _SPREAD_OBJECT.match(head):
            yield from _Values(stream, _is_one_line(head)).rows(wrapper.end() if wrapper else 0)
        else:
            yield from _lines(stream)


def is_one_line_array(file: IO[bytes]) -> bool:
    """Return whether the file's rows are known by their numbers, since they have no lines."""
    return _is_one_line(_head(file))


def _is_one_line(head: str) -> bool:
    return "\n" not in head.strip("[]" + _BLANK) and bool(head.startswith("[") or _WRAPPER.match(head))


def _opens_a_chat(head: str, knows: Knows) -> bool:
    """Return whether the file's first list holds messages, and not rows."""
    if not head.startswith("["):
        return False
    try:
        entry, _ = json.JSONDecoder(strict=False).raw_decode(head[1:].lstrip())
    except (ValueError, RecursionError):
        return False
    return is_message(entry) and not any(knows(key) for key in entry if key != "content")


def _head(file: IO[bytes]) -> str:
    with open_text(file) as stream:
        return stream.read(_BLOCK).strip(_BLANK)


def _lines(stream: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
            continue
        line = line.strip(_BLANK)
        if line:
            try:
                check_decoded(line)
                yield number, strict_json.parse(line.removesuffix(","))
            except BadRow as error:
                yield number, error


class _Values:
    """Holds only a window of the text, so that a large array needs no more memory than a small one.

    ijson would not do: it refuses NaN and tabs in strings, respells numbers, and does not know a row's line.
    """

    def __init__(self, stream: IO[str], by_row: bool) -> None:
        self._stream = stream
        self._by_row = by_row
        self._text = ""  # the window
        self._at = 0  # in it
        self._line = 1  # or the row's number, if `by_row`

    def rows(self, wrapper_length: int) -> Iterator[tuple[int, Any]]:
        if wrapper_length:
            self._peek()
            self._move(self._at + wrapper_length)
            yield from self._array()
            if self._peek() != "}":
                raise Unreadable(self._line, "more keys follow the list of rows. Save that list as a file of its own")
            self._move(self._at + 1)
        while mark := self._peek():
            if mark == "[":
                yield from self._array()
            else:
                yield self._value()

    def values(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            yield self._value()

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._move(self._at + 1)
        while (mark := self._peek()) != "]":
            if not mark:
                raise Unreadable(self._line, "the file ends before its closing ]. Is it cut short?")
            yield self._value()
            mark = self._peek()
            if mark == ",":
                self._move(self._at + 1)
            elif mark not in ("]", ""):
                raise Unreadable(self._line, "it is not valid JSON (a comma or ] must follow a row)")
        self._move(self._at + 1)

    def _value(self) -> tuple[int, Any]:
        line = self._line
        try:
            value, end = self._decode(strict_json.DECODER)
            start = self._at
            check_decoded(self._text[start:end])
            if self._text.count("[", start, end) + self._text.count("{", start, end) > strict_json.MAX_DEPTH:
                strict_json.check_depth(value)
        except BadRow as error:
            value = error
            _, end = self._decode(json.JSONDecoder(strict=False))
        self._move(end)
        if self._by_row:
            self._line += 1
        return line, value

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        while True:
            try:
                return decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise Unreadable(self._line, TOO_LARGE) from None
                if not (cut_off and self._fill()):
                    self._move(error.pos)
                    raise Unreadable(self._line, strict_json.syntax_error(error)) from None
            except (ValueError, RecursionError) as error:
                raise Unreadable(self._line, strict_json.syntax_error(error)) from None

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it. Empty at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._fill():
                return ""
        self._move(found.start())
        return found.group()

    def _move(self, to: int) -> None:
        if not self._by_row:
            self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Read more into the window, and return whether there was more."""
        held = len(self._text) - self._at
        more = self._stream.read(max(_BLOCK, min(held, MAX_ROW_CHARACTERS + 1 - held)))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
