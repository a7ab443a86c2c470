"""Notices and errors in the page's terms: a setting is its control's label, and a folded one has its place said."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace

from truetune.config.run_config import GROUPS
from truetune.notices import Notice
from truetune.web import form
from truetune.web.folders import Folders

FOLDED_TITLE = "All other settings"
_GROUP_OF = {field.name: str(group.__doc__) for group in GROUPS for field in fields(group) if field.name in form.FOLDED}
_SET_TWICE = re.compile(r"\b([Ss]et “[^”]+”) set to")
_STEPS = re.compile(r"^([\d,]+) of ")


@dataclass(frozen=True)
class Controls:
    """The controls in view where a message is shown."""

    labels: Mapping[str, str]  # by the setting that each stands for
    has_folded_settings: bool = False  # whether Set up's other fields bear on what the message is about


SETUP = Controls(form.LABELS, has_folded_settings=True)


def for_page(notices: Iterable[Notice], folders: Folders, controls: Controls = SETUP) -> list[str]:
    """Return a line for each notice, and then where their controls are, once for all of them."""
    notices = list(dict.fromkeys(notices))
    lines = [folders.short(_worded(notice, controls)) for notice in notices]
    return lines + _places(notices, controls)


def facts(lines: Iterable[tuple[str, str]], folders: Folders) -> list[tuple[str, str]]:
    """Reword the lines of a plan or a summary."""
    reworded = []
    for label, value in lines:
        if label == "steps":  # "8 of 16 examples" would read as a share of the data
            value = _STEPS.sub(r"\1, each of ", value)
        reworded.append((label, folders.short(value)))
    return reworded


def _worded(notice: Notice, controls: Controls) -> str:
    def as_control(name: str, value: str | None) -> str:
        control = f"“{controls.labels.get(name, name)}”"
        if value is None or value == "true":
            return control
        return f"{control} set to {value}"

    text = notice.text
    for name in notice.settings:
        if name in controls.labels and "_" in name:  # "data" and "model" read well as they are
            text = re.sub(rf"(?<![\w'`/.-]){name}(?![\w'/`-]|\.\w)", as_control(name, None), text)
    return _SET_TWICE.sub(r"\1 to", replace(notice, text=text).worded(as_control))


def _places(notices: list[Notice], controls: Controls) -> list[str]:
    folded: dict[str, dict[str, None]] = {}
    absent: dict[str, None] = {}
    for notice in notices:
        for name in notice.settings:
            if name in controls.labels:
                continue
            if controls.has_folded_settings and name in _GROUP_OF:
                folded.setdefault(_GROUP_OF[name], {})[name] = None
            elif name in notice.remedy_settings:
                absent[name] = None
    places = []
    if folded:
        groups = "; ".join(f"{', '.join(names)} in “{group}”" for group, names in folded.items())
        places.append(f"In Set up, under “{FOLDED_TITLE}”: {groups}.")
    if absent:
        places.append(f"The page has no control for {', '.join(absent)}: that needs a terminal.")
    return places
