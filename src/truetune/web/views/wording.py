"""Errors and notices name flags and settings. On the page they name its controls, and say where those are."""

import re
from collections.abc import Mapping
from dataclasses import fields

from truetune.config.schema import FIELDS, GROUPS
from truetune.web import form
from truetune.web.folders import Folders

FOLDED_TITLE = "All other settings"
_GROUP = {field.name: group.__doc__ for group in GROUPS for field in fields(group) if field.name in form.FOLDED}
_TERMINAL_ONLY = (*form.NOT_OFFERED, "converter", "dequantize")
_MENTION = re.compile(
    r"(?<!\w)'[^'\n]*'"  # the user's own text
    r"|\btruetune (?:train|export|eval|generate|cache|ui)\b.*?(?=[.,)`](?:\s|$)|$)"  # a command stays one
    r"|(?<![\w/-])(?P<verb>[Ss]et )?--(?P<flag>[a-z][a-z0-9_]*)(?![\w-])(?P<value> (?!to |or |and )(?=\w))?"
    r"|(?<![\w`/.-])(?P<name>[a-z]+(?:_[a-z0-9]+)+)(?![\w/`-]|\.\w)",
    re.MULTILINE,
)
_STEPS = re.compile(r"^([\d,]+) of ")


def for_page(text: str, folders: Folders, labels: Mapping[str, str] = form.LABELS) -> str:
    """`labels` are the controls that are in view, by the flag or setting that each stands for."""
    places: dict[str, str] = {}

    def named(found: re.Match[str]) -> str:
        name = found["flag"] or found["name"]
        if name in _TERMINAL_ONLY:
            places[name] = f"The page has no control for {name}: it needs a terminal."
        if name in _TERMINAL_ONLY or not (name in labels or name in FIELDS):
            return found[0]
        if name not in labels and name in _GROUP:
            places[name] = f"{name} is in Set up, under “{FOLDED_TITLE}”, in “{_GROUP[name]}”."
        label = labels.get(name) or (name if name in _GROUP else form.LABELS[name])
        if found["name"] and label == name:
            return name
        verb, value = found["verb"] or "", found["value"] or ""
        return f"{verb}“{label}”{' to ' if verb and value else value}"

    return "\n".join([_MENTION.sub(named, folders.short(text)), *places.values()])


def facts(lines: list[tuple[str, str]], folders: Folders) -> list[tuple[str, str]]:
    """A plan's or a summary's lines. "8 of 16 examples" would read as a share of the data."""
    return [
        (label, _STEPS.sub(r"\1, each of ", value) if label == "steps" else folders.short(value))
        for label, value in lines
    ]
