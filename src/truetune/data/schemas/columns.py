"""Find a row's shape from its columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from truetune.data.schemas.images import COLUMNS, RowImages, images_of
from truetune.data.schemas.ledger import note, unused
from truetune.data.schemas.messages import opens_with_system, read_messages, said
from truetune.data.schemas.prompt_format import PromptFormat
from truetune.data.schemas.rows import BadRow, Chat, Pair, Row, Tokens, describe, tidy
from truetune.data.schemas.shapes import PARTS, PROMPTS, SHAPES, Shape, token_columns
from truetune.errors import InputError

# Other names for a part. They count only where the row has no column of the part's own name.
_SYNONYMS = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt", "systeminstruction", "system_instruction"),
    "tools": ("functions", "toolconfig", "tool_config"),
    "reasoning": ("reasoning_content",),
    "label": ("kto_tag",),
    "chosen": ("preferred_output", "chosen_response", "response_chosen", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected", "rejected_messages"),
}
# These have other meanings too. They count only where the row has none of the usual columns for a prompt.
_LAST_RESORTS = {
    "messages": ("contents",),
    "prompt": ("prompt_messages", "human", "user"),
    "completion": ("assistant", "gpt"),
}
_FORMATTED = "prompt_format"  # the column that holds the prompt which that setting makes
_MEDIA = ("audio", "audios", "video", "videos")
_KNOWN = {*PARTS, *(name for names in (*_SYNONYMS.values(), *_LAST_RESORTS.values()) for name in names)}
_PART = re.compile(r"(?<=`)\w+(?=`)")
_LISTED_COLUMNS = 20
_READ_THEIR_WAY = ("pretrain", "reward", "distill")  # objectives that change what a row's columns mean
_TEXT = next(shape for shape in SHAPES if shape.title == "text")


@dataclass(frozen=True)
class Fit:
    shape: Shape
    columns: dict[str, str]  # the column that plays each part
    description: str
    unused: tuple[str, ...]


class ShapeFinder:
    """Reads rows of any shape. `columns` says which column plays a part; an empty name hides the part."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        objective: str | None = None,
        prompt_format: str | Sequence[str] | None = None,
        system_prompt: str | None = None,
        drop_system_message: bool | None = False,
        takes_images: bool = True,
    ) -> None:
        self._mapped = {tidy(part): tidy("" if name is None else name) for part, name in (columns or {}).items()}
        self._image_columns = (self._mapped.pop("images"),) if "images" in self._mapped else COLUMNS
        for part, name in self._mapped.items():
            if part not in PARTS:
                hint = f"Did you mean {name}={part}? " if name in PARTS else ""
                raise InputError(f"columns: there is no part {part!r}. {hint}The parts are {', '.join(PARTS)}, images.")
        self._objective, self._system_prompt, self._drops_system = objective, system_prompt, bool(drop_system_message)
        self._takes_images = takes_images or self._image_columns != COLUMNS
        # All that decides how a row is read.
        self.choices = (
            self._mapped,
            self._image_columns,
            objective in _READ_THEIR_WAY and objective,
            prompt_format,
            system_prompt,
            self._drops_system,
            self._takes_images,
        )
        self._format = PromptFormat(prompt_format, self._mapped) if prompt_format else None
        if self._format:
            self._mapped = self._mapped | dict.fromkeys((*PROMPTS, "context"), "") | {"prompt": _FORMATTED}
        self._named = {*self._mapped.values(), *(self._format.columns if self._format else ())} - {""}
        self._fits = lru_cache(1024)(self._find)

    def knows(self, name: str) -> bool:
        return tidy(name) in _KNOWN or tidy(name) in self._named

    def names(self, part: str) -> bool:
        """Whether the user said which column plays `part`."""
        return bool(self._mapped.get(part))

    def columns_of(self, value: Any) -> dict[str, Any]:
        """The row as columns. The prompt that `prompt_format` makes takes the place of those that went into it."""
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise BadRow(f"it is {describe(value)}, not an object with columns")
        if not self._format:
            return value
        spent = self._format.columns - {*self._mapped.values()}
        return {_FORMATTED: self._format.fill(value)} | {k: v for k, v in value.items() if tidy(k) not in spent}

    def read(self, value: Any, folder: Path = Path()) -> tuple[Row, str]:
        """The row, and its shape in words. What it leaves unused goes to `ledger.remarks`."""
        images = RowImages(folder, seen=self._takes_images)
        row, shape = self._read(images.take(self.columns_of(value), self._image_columns, self.knows))
        row = images.put_back(row)
        return row, f"{shape}, with images" if images_of(row) else shape

    def _read(self, value: dict[str, Any]) -> tuple[Row, str]:
        if media := next((name for name in _MEDIA if isinstance(value.get(name), list | dict) and value[name]), None):
            raise BadRow(f"it has `{media}`, and only text and images can be trained")
        if _is_by_column(value):
            raise BadRow('it holds a whole table, column by column. Save a row at a time (pandas: orient="records")')
        fit = self._fit_of(value)
        row = {part: value[name] for part, name in fit.columns.items() if value[name] is not None}
        for part in fit.columns:
            if part not in row and (part in fit.shape.needs or part == "label"):
                raise BadRow(f"`{fit.columns[part]}` is null")
        try:
            read = self.with_system(fit.shape.read(fit.shape, row))
        except BadRow as fault:  # a reader knows the parts, and the user knows the columns
            raise BadRow(_PART.sub(lambda part: fit.columns.get(part[0], part[0]), str(fault))) from None
        if isinstance(read, Chat) and read.column_reasoning and self.names("reasoning"):
            read = replace(read, column_reasoning=False)
        others = [name for name in fit.unused if value[name] not in (None, "")]
        if not isinstance(read, Tokens):
            unused("column", others)
            return read, fit.description
        columns = token_columns(row, {k: v for k, v in value.items() if k != fit.columns["input_ids"]})
        unused("column", (name for name in others if name not in columns))
        for name in (name for name in others if name in columns and "mask" in name):
            note(f"only a loss of your own reads `{name:.60}`. As a mask: --columns completion_mask={name:.60}")
        return replace(read, columns=columns), _described(fit.shape.title, fit.columns, tuple(value), tuple(columns))

    def with_system(self, row: Row) -> Row:
        """With `system_prompt`, where the row has no system message, or its own is dropped."""
        if not self._system_prompt and not self._drops_system:
            return row
        if isinstance(row, Pair):
            return replace(row, chosen=self._with_system(row.chosen), rejected=self._with_system(row.rejected))
        if isinstance(row, Chat):
            return self._with_system(row)
        if self._system_prompt:
            note("system_prompt is not used, as only a chat can have it")
        if self._drops_system:
            note("drop_system_message has no effect, as text and tokens are taken as they are")
        return row

    def _with_system(self, chat: Chat) -> Chat:
        while self._drops_system and len(chat.messages) > 1 and opens_with_system(chat.messages):
            note("the system message is left out, by drop_system_message")
            chat = replace(chat, messages=chat.messages[1:], start=max(chat.start - 1, 0))
        if not self._system_prompt:
            return chat
        if opens_with_system(chat.messages):
            note("the row's own system message is used, and system_prompt is not")
            return chat
        messages = [said("system", self._system_prompt), *chat.messages]
        return replace(chat, messages=messages, start=chat.start and chat.start + 1)

    def _fit_of(self, value: dict[str, Any]) -> Fit:
        fits = self._fits(tuple(value))
        fit = fits[0] if len(fits) == 1 else _settle(fits, value)
        # In a table of text and chats, each row has the other kind's columns too, with nothing in them.
        if value.get("text") and not self._named and not any(value[fit.columns[part]] for part in fit.shape.needs):
            return _fit(_TEXT, {"text": "text"}, tuple(value))
        return fit

    def _parts(self, names: tuple[str, ...]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in names:
            if found.setdefault(tidy(name), name) != name and self.knows(name):
                raise BadRow(f"it has both `{found[tidy(name)]}` and `{name}`. Rename one of them")
        if missing := [name for name in self._mapped.values() if name and name not in found]:
            raise BadRow(f"it has no column `{missing[0]}`, which `columns` names. Its columns are {_listed(names)}")
        parts = {part: name for part, name in found.items() if part not in self._mapped.values()}
        for part, others in _SYNONYMS.items():
            if part not in parts and (other := next((other for other in others if other in parts), None)):
                parts[part] = parts[other]
        if not {*parts, *filter(self._mapped.get, self._mapped)} & {*PROMPTS, "text", "input_ids"}:
            for part, others in _LAST_RESORTS.items():
                if part not in parts and (other := next((other for other in others if other in parts), None)):
                    parts[part] = parts[other]
        if self._format and "solution" in parts and not parts.keys() & {"completion", "response", "answer", "output"}:
            parts["completion"] = parts["solution"]
        parts = {part: name for part, name in parts.items() if part not in self._mapped}
        if "rejected" in parts and not {"chosen"} & {*parts, *self._mapped}:  # then the plain answer is the chosen one
            for answer in filter(parts.get, ("output", "response", "completion")):
                parts["chosen"] = parts[answer]
        return parts | {part: found[name] for part, name in self._mapped.items() if name}

    def _find(self, names: tuple[str, ...]) -> list[Fit]:
        parts = self._parts(names)
        if self._objective != "reward":
            parts.pop("margin", None)
        named = {part for part, name in self._mapped.items() if name}
        shapes = [shape for shape in SHAPES if {*shape.needs} <= {*parts} and named <= shape.uses]
        shapes = [shape for shape in shapes if {*shape.needs} <= named] or shapes
        if self._objective and self._objective != "distill":  # which takes text and chats alike
            shapes = [s for s in shapes if (s.title == "text") == (self._objective == "pretrain") or s.rank] or shapes
        if not shapes:
            raise BadRow(
                f"no shape fits its columns: {_listed(names)}. Say which column plays each part, as in "
                "`--columns prompt=NAME,completion=NAME`, `messages=NAME`, `chosen=NAME,rejected=NAME` or `text=NAME`. "
                "A table with no header has numbers for names: `--columns prompt=1,completion=2`"
            )
        shapes = [shape for shape in shapes if shape.rank == max(other.rank for other in shapes)]
        fits = [_fit(shape, parts, names) for shape in shapes]
        return [fit for fit in fits if not any({*fit.columns} < {*other.columns} for other in fits)]


def _is_by_column(value: dict[str, Any]) -> bool:
    return bool(value) and all(isinstance(cells, dict) and "0" in cells for cells in value.values())


def _fit(shape: Shape, parts: dict[str, str], names: tuple[str, ...]) -> Fit:
    columns = {part: parts[part] for part in (*shape.needs, *shape.may_use) if part in parts}
    title = "labelled answers" if "label" in columns else shape.title
    others = tuple(name for name in names if name not in columns.values())
    return Fit(shape, columns, _described(title, columns, names), others)


def _described(title: str, columns: dict[str, str], names: tuple[str, ...], per_token: tuple[str, ...] = ()) -> str:
    others = sorted((name for name in names if name not in columns.values()), key=str)
    groups = {
        "for a loss": [name for name in others if name in per_token],
        "not used": [name for name in others if name not in per_token],
    }
    rest = "".join(f"; {role}: {_listed(group)}" for role, group in groups.items() if group)
    return f"{title} ({', '.join(columns.values())}{rest})"


def _settle(fits: list[Fit], value: dict[str, Any]) -> Fit:
    """Several shapes fit the columns. The values may still leave only one."""
    fits = [fit for fit in fits if all(value[fit.columns[part]] not in (None, "") for part in fit.shape.needs)] or fits[
        :1
    ]
    fits = [fit for fit in fits if not _prompt_is_answered(fit, value)] or fits
    others = [fit for fit in fits if fit.shape.title != "text"]
    if len(fits) == 1:
        return fits[0]
    if len(others) == 1 and _restates(
        value[next(f for f in fits if f not in others).columns["text"]], others[0], value
    ):
        return others[0]
    choices = " or ".join(
        f"`--columns {','.join(f'{part}={fit.columns[part]}' for part in fit.shape.needs)}`" for fit in fits
    )
    raise BadRow(f"more than one shape fits its columns: {_listed(tuple(value))}. Choose one with {choices}")


def _prompt_is_answered(fit: Fit, value: dict[str, Any]) -> bool:
    """Sets of pairs often repeat the chosen chat as `messages`, which is then no prompt."""
    if fit.shape.needs != ("messages", "chosen", "rejected"):
        return False
    messages = read_messages(value[fit.columns["messages"]], "messages")
    return bool(messages) and messages[-1]["role"] == "assistant"


def _restates(text: Any, fit: Fit, value: dict[str, Any]) -> bool:
    """Many sets carry a `text` column that is only their other columns in some prompt format."""
    originals = [value[fit.columns[part]] for part in fit.shape.needs]
    return isinstance(text, str) and all(isinstance(piece, str) and piece.strip() in text for piece in originals)


def _listed(names: tuple[str, ...] | list[str]) -> str:
    shown = ", ".join(f"{name!s:.60}" for name in names[:_LISTED_COLUMNS]) or "none"
    return f"{shown} and {len(names) - _LISTED_COLUMNS:,} more" if len(names) > _LISTED_COLUMNS else shown
