"""Find a row's shape from its columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from truetune.data.schemas.images import COLUMNS, RowImages, images_of
from truetune.data.schemas.messages import opens_with_system, read_messages, said
from truetune.data.schemas.prompt_format import PromptFormat
from truetune.data.schemas.remarks import COLUMN, ROWS, Remark, note, unused
from truetune.data.schemas.rows import BadRow, Chat, Document, Pair, Row, Tokens, describe, kind_of, tidy
from truetune.data.schemas.shapes import (
    ANSWERS,
    LABEL_SHAPES,
    PARTS,
    PROMPTS,
    SHAPES,
    TEXT,
    Shape,
    is_label,
    token_columns,
    with_answer_as_label,
)
from truetune.data.wording import listed_columns
from truetune.errors import InputError
from truetune.objectives import objective_class, objectives_for

# Other names for a part. They count only where the row has no column of the part's own name.
_SYNONYMS = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt", "systeminstruction", "system_instruction"),
    "tools": ("functions", "toolconfig", "tool_config"),
    "reasoning": ("reasoning_content",),
    "label": ("kto_tag",),
    "finished": ("finish_reason", "stop_reason"),
    "chosen": ("preferred_output", "chosen_response", "response_chosen", "chosen_messages"),
    "rejected": ("non_preferred_output", "rejected_response", "response_rejected", "rejected_messages"),
}
# These have other meanings too. They count only where the row has none of the usual columns for a prompt.
_LAST_RESORTS = {
    "messages": ("contents",),
    "prompt": ("prompt_messages", "human", "user"),
    "completion": ("assistant", "gpt"),
}
# A spreadsheet's headings. They count only where the row has no other prompt, or no other answer.
_PLURAL_PROMPTS = {part: (f"{part}s",) for part in ("prompt", "instruction", "question", "problem", "input")}
_PLURAL_PROMPTS |= {"query": ("queries",), "text": ("texts",)}
_PLURAL_ANSWERS = {part: (f"{part}s",) for part in ("completion", "response", "answer", "output", "solution")}
_INITIALS = {"question": ("q",), "answer": ("a",)}
_MOST_BESIDE_INITIALS = 6  # columns: among many, an initial can mean anything

_KNOWN = {*PARTS}.union(*(_SYNONYMS | _PLURAL_ANSWERS).values(), *_LAST_RESORTS.values(), *_PLURAL_PROMPTS.values())
_STARTS = {*PROMPTS, "text", "input_ids"}  # the parts that a shape can begin with
_FORMATTED = "prompt_format"  # the column that holds the prompt which that setting makes
_MEDIA = ("audio", "audios", "video", "videos")
_QUOTED_PART = re.compile(r"(?<=`)\w+(?=`)")
_NAME_THE_COLUMNS = (
    "Say which column plays each part, as in `columns=prompt=NAME,completion=NAME`, `columns=messages=NAME`, "
    "`columns=chosen=NAME,rejected=NAME`, `columns=text=NAME,label=NAME` or, for plain text, `columns=text=NAME`. "
    "A table with no header has numbers for names: `columns=prompt=1,completion=2`."
)


@dataclass(frozen=True)
class Fit:
    """A shape, laid over a row's columns."""

    shape: Shape
    columns: dict[str, str]  # the column that plays each part
    description: str
    unused: tuple[str, ...]
    label_column: str | None = None  # that would make plain text a text with a label

    @property
    def needed(self) -> list[str]:
        """The columns without which the row would not have this shape."""
        return [self.columns[part] for part in self.shape.needs]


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
        _check_parts(self._mapped)
        self._prefers = objective_class(objective).prefers
        self._reads_margin = objective_class(objective).classifier
        self._reads_labels = objective_class(objective).has_labels
        self._is_undecided = objective is None
        self._system_prompt = system_prompt
        self._drops_system = bool(drop_system_message)
        self._takes_images = takes_images or self._image_columns != COLUMNS
        # All that decides how a row is read.
        self.choices = (
            self._mapped,
            self._image_columns,
            self._prefers,
            self._reads_margin,
            self._reads_labels,
            prompt_format or None,
            system_prompt or None,
            self._drops_system,
            self._takes_images,
        )
        self._format = PromptFormat(prompt_format, self._mapped) if prompt_format else None
        if self._format:
            self._mapped = self._mapped | dict.fromkeys((*PROMPTS, "context"), "") | {"prompt": _FORMATTED}
        self._named_parts = [part for part, name in self._mapped.items() if name]
        self._named = {self._mapped[part] for part in self._named_parts}
        if self._format:
            self._named |= self._format.columns
        self._fits = lru_cache(1024)(self._find)
        self._last_fit: Fit | None = None

    def knows(self, name: str) -> bool:
        """Return whether a column of this name can be read."""
        return is_usual_name(name) or tidy(name) in self._named

    def names(self, part: str) -> bool:
        """Return whether the user said which column plays `part`."""
        return part in self._named_parts

    def read(self, value: object, folder: Path = Path()) -> tuple[Row, str]:
        """Return the row, and its shape in words. What it leaves unused goes to `remarks`."""
        images = RowImages(folder, seen=self._takes_images)
        row, shape = self._read(images.take(self._columns_of(value), self._image_columns, self.knows))
        row = images.put_back(row)
        if images_of(row):
            shape += ", with images"
        return row, shape

    def _columns_of(self, value: object) -> dict[str, Any]:
        """The prompt that `prompt_format` makes takes the place of the columns that went into it."""
        if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise BadRow(f"it is {describe(value)}, not an object with columns")
        if not self._format:
            return value
        spent = self._format.columns - {*self._mapped.values()}
        rest = {name: cell for name, cell in value.items() if tidy(name) not in spent}
        return {_FORMATTED: self._format.fill(value)} | rest

    def _read(self, value: dict[str, Any]) -> tuple[Row, str]:
        refuse_media(value)
        if value and all(isinstance(cells, dict) and "0" in cells for cells in value.values()):
            raise BadRow('it holds a whole table, column by column. Save a row at a time (pandas: orient="records")')
        fit = self._fit_of(value)
        parts = {part: value[name] for part, name in fit.columns.items() if value[name] is not None}
        for part, name in fit.columns.items():
            if part not in parts and (part in fit.shape.needs or part == "label"):
                raise BadRow(f"`{name}` is null")
        try:
            row = self._with_system(fit.shape.read(fit.shape, parts))
        except BadRow as error:  # a reader knows the parts, and the user knows the columns
            text = _QUOTED_PART.sub(lambda part: fit.columns.get(part[0], part[0]), str(error))
            raise BadRow(text, error.remedy) from None
        if isinstance(row, Chat) and self._reads_labels:
            row = with_answer_as_label(row)
        if isinstance(row, Document) and fit.label_column:
            row = replace(row, has_label=is_label(value[fit.label_column]))
        if isinstance(row, Chat) and row.column_reasoning and self.names("reasoning"):
            row = replace(row, column_reasoning=False)
        others = [name for name in fit.unused if value[name] not in (None, "")]
        if isinstance(row, Tokens):
            return _with_token_columns(row, fit, parts, value, others)
        unused(COLUMN, others)
        return row, fit.description

    def _with_system(self, row: Row) -> Row:
        """Add `system_prompt`, where the row has no system message, or its own is dropped."""
        if isinstance(row, Pair):
            return replace(
                row, chosen=self._chat_with_system(row.chosen), rejected=self._chat_with_system(row.rejected)
            )
        if isinstance(row, Chat):
            return self._chat_with_system(row)
        if self._system_prompt:
            note("system_prompt is not used, as only a chat can have it")
        if self._drops_system:
            note("drop_system_message has no effect, as text and tokens are taken as they are")
        return row

    def _chat_with_system(self, chat: Chat) -> Chat:
        while self._drops_system and len(chat.messages) > 1 and opens_with_system(chat.messages):
            note("the system message is left out, by drop_system_message")
            chat = replace(chat, messages=chat.messages[1:], start=max(chat.start - 1, 0))
        if not self._system_prompt:
            return chat
        if opens_with_system(chat.messages):
            if chat.messages[0]["content"] != self._system_prompt:
                note("the row's own system message is used, and system_prompt is not")
            return chat
        messages = [said("system", self._system_prompt), *chat.messages]
        return replace(chat, messages=messages, start=chat.start + 1 if chat.start else 0)

    def _fit_of(self, value: dict[str, Any]) -> Fit:
        names = tuple(value)
        fits = self._fits(names)
        if not fits:
            raise self._no_shape(names)
        fit = fits[0] if len(fits) == 1 else _settle(fits, value)
        # In a table of text and chats, each row has the other kind's columns too, with nothing in them.
        if value.get("text") and not self._named and not any(value[name] for name in fit.needed):
            return _fit(TEXT, {"text": "text"}, names)
        self._last_fit = fit
        return fit

    def _no_shape(self, names: tuple[str, ...]) -> BadRow:
        """Name the missing column where the earlier rows, or this one's other columns, tell it."""
        columns = listed_columns(names)
        missing = []
        if self._last_fit:
            missing = [name for name in self._last_fit.needed if name not in names]
        if missing:
            lacking = " and no ".join(f"`{name:.60}`" for name in missing)
            return BadRow(f"it has no {lacking}, which earlier rows have. Its columns are {columns}")
        parts = self._parts(names)
        begun = [shape for shape in SHAPES if len(shape.needs) == 2 and shape.needs[0] in parts]
        answers = dict.fromkeys(f"`{shape.needs[1]}`" for shape in begun if shape.needs[1] not in parts)
        lacking = f". It has no {' or '.join(answers)}" if answers else ""
        return BadRow(f"no shape fits its columns: {columns}{lacking}", _NAME_THE_COLUMNS)

    def _parts(self, names: tuple[str, ...]) -> dict[str, str]:
        """Return the column that would play each part. Any other column is listed under its own tidy name."""
        found = self._by_tidy_name(names)
        parts = {part: name for part, name in found.items() if part not in self._mapped.values()}

        def has_any(wanted: set[str]) -> bool:
            return not wanted.isdisjoint([*parts, *self._named_parts])

        _add_other_names(parts, _SYNONYMS)
        if not has_any(_STARTS):
            _add_other_names(parts, _LAST_RESORTS)
        if not has_any(_STARTS | {"chosen"}):
            has_initials = {"q", "a"} <= parts.keys() and len(parts) <= _MOST_BESIDE_INITIALS
            _add_other_names(parts, _INITIALS if has_initials else _PLURAL_PROMPTS)
        if not has_any(ANSWERS | {"text", "messages", "chosen", "rejected"}):
            _add_other_names(parts, _PLURAL_ANSWERS)
        if self._reads_labels and "label_text" in parts:  # many sets have it beside their classes' numbers
            parts["label"] = parts["label_text"]
        if self._format and "solution" in parts and not parts.keys() & {"completion", "response", "answer", "output"}:
            parts["completion"] = parts["solution"]
        parts = {part: name for part, name in parts.items() if part not in self._mapped}
        if "rejected" in parts and "chosen" not in self._mapped:  # then the plain answer is the chosen one
            _add_other_names(parts, {"chosen": ("completion", "response", "output")})
        return parts | {part: found[self._mapped[part]] for part in self._named_parts}

    def _by_tidy_name(self, names: tuple[str, ...]) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in names:
            first = found.setdefault(tidy(name), name)
            if first != name and self.knows(name):
                raise BadRow(f"it has both `{first}` and `{name}`. Rename one of them")
        for name in self._mapped.values():
            if name and name not in found:
                raise BadRow(
                    f"it has no column `{name}`, which `columns` names. Its columns are {listed_columns(names)}"
                )
        return found

    def _find(self, names: tuple[str, ...]) -> list[Fit]:
        """Return the shapes that fit these columns best."""
        parts = self._parts(names)
        if not self._reads_margin:
            parts.pop("margin", None)
        named = set(self._named_parts)
        if self._is_undecided and named <= {"text", "label"} and "label" in named and "text" in parts:
            return [replace(_fit(TEXT, parts, names), label_column=parts["label"])]
        candidates = (*SHAPES, *LABEL_SHAPES) if self._reads_labels else SHAPES
        shapes = [shape for shape in candidates if {*shape.needs} <= {*parts} and named <= shape.uses]
        if not (self._reads_labels and named == {"text"}):
            shapes = [shape for shape in shapes if {*shape.needs} <= named] or shapes
        if self._prefers:
            wants_text = self._prefers == "text"
            shapes = [shape for shape in shapes if (shape is TEXT) == wants_text or shape.rank] or shapes
        top_rank = max((shape.rank for shape in shapes), default=0)
        fits = [_fit(shape, parts, names) for shape in shapes if shape.rank == top_rank]
        only_renames_text = named == {"text"} and self._mapped["text"] != "text"  # text=text asks for the text alone
        if not named or only_renames_text:
            fits = [replace(fit, label_column=parts.get("label")) for fit in fits]
        return [fit for fit in fits if not any({*fit.columns} < {*other.columns} for other in fits)]


def is_usual_name(name: str) -> bool:
    """Return whether a column of this name is read with no `columns` to name it."""
    return tidy(name) in _KNOWN


def default_objective(row: Row) -> str:
    """Return the objective that a row calls for. Tokens with a mask are a prompt and its answer."""
    if isinstance(row, Tokens) and row.trained is not None and not all(row.trained[1:]):
        return objectives_for("chats")[0]
    return objectives_for(kind_of(row))[0]


def label_guess(row: Row, finder: ShapeFinder, objective: str | None) -> Remark | None:
    """Say how a `label` that the user did not name is read. Many a label is a class, and not the answer's worth."""
    kind = kind_of(row)
    if kind != "labelled answers" or finder.names("label") or kind in objective_class(objective).default_for:
        return None
    if objective:
        outcome = ""
    else:
        outcome = f", so the objective is {default_objective(row)}"
    text = f"`label` is taken to say whether an answer is desirable{outcome}"
    return Remark(ROWS, text, "If it does not, hide it with `columns=label=`.")


def refuse_media(value: dict[str, Any]) -> None:
    """Refuse a row that has media other than images."""
    for name in _MEDIA:
        if isinstance(value.get(name), list | dict) and value[name]:
            raise BadRow(f"it has `{name}`, and only text and images can be used")


def _check_parts(mapped: dict[str, str]) -> None:
    for part, name in mapped.items():
        if part not in PARTS:
            hint = f"Did you mean {name}={part}? " if name in PARTS else ""
            text = f"columns: there is no part {part!r}. {hint}The parts are {', '.join(PARTS)}, images."
            raise InputError(text, settings=["columns"])


def _add_other_names(parts: dict[str, str], other_names: Mapping[str, tuple[str, ...]]) -> None:
    """Give each part that has no column the first of its other names that the row has."""
    for part, others in other_names.items():
        for other in others:
            if other in parts:
                parts.setdefault(part, parts[other])


def _with_token_columns(
    row: Tokens, fit: Fit, parts: dict[str, Any], value: dict[str, Any], others: list[str]
) -> tuple[Row, str]:
    """Keep the columns that have a number for each token, for a loss to read."""
    columns = token_columns(parts, {name: cell for name, cell in value.items() if name != fit.columns["input_ids"]})
    unused(COLUMN, (name for name in others if name not in columns))
    for name in others:
        if name in columns and "mask" in name:
            note(f"only a loss of your own reads `{name:.60}`", "To mask with it, set `columns=completion_mask=NAME`.")
    return replace(row, columns=columns), _described(fit.shape.title, fit.columns, tuple(value), tuple(columns))


def _fit(shape: Shape, parts: dict[str, str], names: tuple[str, ...]) -> Fit:
    columns = {part: parts[part] for part in (*shape.needs, *shape.may_use) if part in parts}
    if "label" in columns and "label" in shape.may_use:
        title = "labelled answers"
    else:
        title = shape.title
    others = tuple(name for name in names if name not in columns.values())
    return Fit(shape, columns, _described(title, columns, names), others)


def _described(title: str, columns: dict[str, str], names: tuple[str, ...], per_token: tuple[str, ...] = ()) -> str:
    others = sorted((name for name in names if name not in columns.values()), key=str)
    groups = {
        "for a loss": [name for name in others if name in per_token],
        "not used": [name for name in others if name not in per_token],
    }
    rest = "".join(f"; {role}: {listed_columns(group)}" for role, group in groups.items() if group)
    return f"{title} ({', '.join(columns.values())}{rest})"


def _settle(fits: list[Fit], value: dict[str, Any]) -> Fit:
    """Several shapes fit the columns. The values may still leave only one."""
    filled = [fit for fit in fits if all(value[name] not in (None, "") for name in fit.needed)]
    fits = filled or fits[:1]
    fits = [fit for fit in fits if not _prompt_is_answered(fit, value)] or fits
    if len(fits) == 1:
        return fits[0]
    texts = [fit for fit in fits if fit.shape is TEXT]
    others = [fit for fit in fits if fit.shape is not TEXT]
    if len(others) == 1 and _restates(value[texts[0].columns["text"]], others[0], value):
        return others[0]
    choices = [",".join(f"{part}={fit.columns[part]}" for part in fit.shape.needs) for fit in fits]
    remedy = f"Choose one with {' or '.join(f'`columns={choice}`' for choice in choices)}."
    raise BadRow(f"more than one shape fits its columns: {listed_columns(tuple(value))}", remedy)


def _prompt_is_answered(fit: Fit, value: dict[str, Any]) -> bool:
    """Sets of pairs often repeat the chosen chat as `messages`, which is then no prompt."""
    if fit.shape.needs != ("messages", "chosen", "rejected"):
        return False
    messages = read_messages(value[fit.columns["messages"]], "messages")
    return bool(messages) and messages[-1]["role"] == "assistant"


def _restates(text: object, fit: Fit, value: dict[str, Any]) -> bool:
    """Many sets carry a `text` column that is only their other columns in some prompt format."""
    originals = [value[name] for name in fit.needed]
    return isinstance(text, str) and all(isinstance(piece, str) and piece.strip() in text for piece in originals)
