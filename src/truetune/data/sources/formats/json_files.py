"""Stream the rows of a JSON array, of JSON Lines, or of objects that follow one another."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from truetune.data.schemas import strict_json
from truetune.data.schemas.messages import is_message
from truetune.data.schemas.rows import BadRow, Unreadable
from truetune.data.sources.formats.text_files import MAX_ROW_CHARACTERS, TOO_LARGE, check_decoded, open_text

_BLOCK = 2**20
_BLANK = " \t\n\ufeff\x1a\x1e"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|instances|items|train)"\s*:\s*(?=\[\s*\{)')
_SPREAD_OBJECT = re.compile(r'\{[ \t]*\n\s*"')


def read_json(path: Path, knows: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """Each row's line, or its number in a one-line array, with its value or its fault."""
    head = _head(path)
    first, _, rest = head.partition("\n")
    wrapper = None if rest.lstrip().startswith("{") and first.rstrip().endswith("}") else _WRAPPER.match(head)
    lines_of_lists = first.rstrip().endswith("]") and rest.lstrip().startswith("{")
    with open_text(path) as stream:
        if _opens_a_chat(head, knows):
            yield from _lines(stream) if first.rstrip(", ").endswith("]") else _Values(stream, False).values()
        elif wrapper or _SPREAD_OBJECT.match(head) or (head.startswith("[") and not lines_of_lists):
            yield from _Values(stream, is_one_line_array(path)).rows(wrapper.end() if wrapper else 0)
        else:
            yield from _lines(stream)


def _opens_a_chat(head: str, knows: Callable[[str], bool]) -> bool:
    """Whether the file's first list holds messages, and not rows."""
    try:
        entry = json.JSONDecoder(strict=False).raw_decode(head[1:].lstrip())[0] if head.startswith("[") else None
    except (ValueError, RecursionError):
        return False
    return is_message(entry) and not any(knows(key) for key in entry or () if key != "content")


def is_one_line_array(path: Path) -> bool:
    head = _head(path)
    return "\n" not in head.strip("[]" + _BLANK) and bool(head.startswith("[") or _WRAPPER.match(head))


def _head(path: Path) -> str:
    with open_text(path) as stream:
        return stream.read(_BLOCK).strip(_BLANK)


def _lines(stream: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, BadRow(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
        elif line := line.strip(_BLANK):
            try:
                check_decoded(line)
                yield number, strict_json.parse(line.removesuffix(","))
            except BadRow as fault:
                yield number, fault


class _Values:
    """Holds only a window of the text, so that a large array needs no more memory than a small one.

    ijson would not do: it refuses NaN and tabs in strings, respells numbers, and does not know a row's line.
    """

    def __init__(self, stream: IO[str], by_row: bool) -> None:
        self._stream, self._text, self._at = stream, "", 0
        self._line, self._by_row = 1, by_row  # `_line` counts rows if `by_row`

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
            if (mark := self._peek()) == ",":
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
        except BadRow as fault:
            value, end = fault, self._decode(json.JSONDecoder(strict=False))[1]
        self._move(end)
        self._line += self._by_row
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
                    raise Unreadable(self._line, strict_json.syntax_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise Unreadable(self._line, strict_json.syntax_fault(error)) from None

    def _peek(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._fill():
                return ""
        self._move(found.start())
        return found.group()

    def _move(self, to: int) -> None:
        self._line += 0 if self._by_row else self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if more := self._stream.read(max(_BLOCK, min(held, MAX_ROW_CHARACTERS + 1 - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
