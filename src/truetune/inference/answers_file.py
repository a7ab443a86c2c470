"""The lines of `truetune generate`, in a file that the same command goes on with."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truetune import files
from truetune.data.prompts import PromptRow
from truetune.data.schemas.images import portable
from truetune.data.schemas.rows import Chat, Tokens
from truetune.errors import InputError, RunError, check_version

FORMAT_VERSION = 1
Line = dict[str, Any]
_ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")  # line breaks to some readers, and what UTF-8 cannot hold


def line_of(row: PromptRow, answer: Line) -> Line:
    """Return a line with the prompt in columns that training reads, and none that it would take for another shape."""
    line: Line = {"row": row.number}
    question = row.question
    if isinstance(question, Tokens):
        line["input_ids"] = row.ids + answer["completion_ids"]
        line["completion_mask"] = [0] * len(row.ids) + [1] * len(answer["completion_ids"])
    elif isinstance(question, Chat) and question.images:
        line |= {"messages": row.messages} | portable({"images": question.images})
    elif isinstance(row.prompt, str):
        line["prompt"] = row.prompt
    else:
        line["messages"] = row.prompt
    if isinstance(question, Chat):
        around = {"tools": question.tools, "chat_template_kwargs": json.loads(question.variables or "{}")}
        line |= {name: value for name, value in around.items() if value}
    line |= answer
    if row.reference is not None:
        line["reference"] = row.reference
    return line


def _as_json(line: Line) -> str:
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(line, ensure_ascii=False, default=str))


class AnswersFile:
    """A hidden record beside it says what its lines were made from."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._record = self.path.parent / f".{self.path.name}.generate.json"

    def record(self) -> dict[str, Any]:
        """Return the record, which is empty unless `generate` has written lines here."""
        if not (self.path.is_file() and self.path.stat().st_size and self._record.is_file()):
            return {}
        try:
            record = dict(json.loads(self._record.read_bytes()))
        except (ValueError, TypeError):
            return {}
        check_version(str(self._record), record.get("version"), FORMAT_VERSION)
        return record

    @contextmanager
    def claimed(self) -> Iterator[None]:
        name = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:20]
        try:
            lock = FileLock(files.cache_dir() / "locks" / name).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another truetune generate is writing {self.path}.") from None
        with lock:
            yield

    def start(self, record: dict[str, Any], rows: list[int]) -> list[Line]:
        """Return the whole lines that it holds already. `rows` has the row of each line that it is to hold."""
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"output_file: {self.path} is not a file.", settings=["output_file"])
        try:
            if self.path.exists() and self.path.stat().st_size:
                return self._resume(record, rows)
            files.write_text(self._record, json.dumps({"version": FORMAT_VERSION} | record))
            self.path.touch()
        except OSError as error:
            raise InputError(
                f"output_file: cannot write {self.path}: {error.strerror}.", settings=["output_file"]
            ) from None
        return []

    def append(self, lines: list[Line]) -> None:
        try:
            with self.path.open("a", encoding="utf-8", newline="\n") as file:
                file.writelines(_as_json(line) + "\n" for line in lines)
        except OSError as error:
            raise RunError(f"Could not write to {self.path}: {error.strerror}. The same command resumes.") from None

    def _resume(self, record: dict[str, Any], rows: list[int]) -> list[Line]:
        advice = "It is left as it is. Remove it, or choose another output_file."
        earlier = self.record()
        if not earlier:
            raise InputError(f"{self.path} exists, and truetune generate did not write it. {advice}")
        changed = [name for name in record if record[name] != earlier.get(name)]
        if changed:
            raise InputError(f"{self.path} was written with other values of: {', '.join(changed)}. {advice}")
        content = self.path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]
        try:
            lines = [json.loads(text) for text in whole.splitlines()]
            intact = [line["row"] for line in lines] == rows[: len(lines)]
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise InputError(f"{self.path} has been changed since it was written. {advice}")
        if len(whole) < len(content):
            os.truncate(self.path, len(whole))
        return lines
