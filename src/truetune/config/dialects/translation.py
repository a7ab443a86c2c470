"""How a dialect's table is applied. Each key is translated, ignored as harmless, or refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from truetune.config.dialects.spelling import canonical, is_setting, meant, plain_key
from truetune.config.run_config import ALIASES, FIELDS
from truetune.errors import InputError
from truetune.notices import Notice

Raw = Any  # a value as a file or a flag gave it: text, a number, a list or a mapping
# The setting that a key becomes, or a function of the key's value.
Rule = str | Callable[["Translation", Any], None]
Convert = Callable[[str, Any], Any]

_TRUE = ("true", "yes", "on", "1", "t", "y")
_FALSE = ("false", "no", "off", "0", "f", "n")
_WRONG_SHAPE = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, OSError)  # what a rule raises then


@dataclass(frozen=True)
class Dialect:
    """How one trainer's keys become settings."""

    title: str
    table: Mapping[str, Rule]  # a key with `*` is a pattern; truetune's own settings need no entry
    finish: Sequence[Callable[["Translation"], None]] = ()  # for what depends on several keys
    own_flags: tuple[str, ...] = ()  # truetune's names that keep this trainer's meaning on the command line too
    blank_is_absent: bool = True  # else a key with no value takes back what an earlier layer of settings said

    def rule(self, key: str) -> Rule | None:
        """Return the rule for a key, or None if this trainer has no such key."""
        if key in self.table:
            return self.table[key]
        if is_setting(key):
            return canonical(key)
        return next((rule for name, rule in self.table.items() if "*" in name and fnmatchcase(key, name)), None)


class _Given(dict[str, Any]):
    """Knows which keys were asked for, so that one that no step reads is named as ignored."""

    def __init__(self, entries: Mapping[str, Raw]) -> None:
        super().__init__(entries)
        self.asked: set[object] = set()

    def get(self, key: str, default: Raw = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)


class Translation:
    """One config's keys as checked settings. `fixed` holds those that the command line has set, which stay."""

    def __init__(
        self, dialect: Dialect, given: Mapping[str, Raw], convert: Convert, fixed: Mapping[str, Raw], file: Path
    ) -> None:
        self.dialect = dialect
        self.file = file  # the config
        self.folder = file.parent
        self.fixed = fixed
        self._convert = convert
        self.given = _Given({plain_key(key): value for key, value in given.items() if value is not None})
        self.blank = {plain_key(key) for key, value in given.items() if value is None}
        self.values: dict[str, Any] = dict(fixed)
        self.packs = False  # the other trainer would fill each sequence with rows
        self.ignored: list[str] = []
        self.defaults: list[str] = []  # the settings that took the other trainer's default
        self.notes: list[str] = []
        self.problems: list[Notice] = []
        self.key = ""  # the one being translated, which problems and notes are put down to
        self._origins: dict[str, str] = {}  # for each setting, the key that set it
        for key, value in given.items():
            if value is not None or not dialect.blank_is_absent:
                self.apply(key, dialect.rule(plain_key(key)), value)
        for step in dialect.finish:
            self.apply("", lambda translation, step: step(translation), step)
        self.ignored += [key for key in self.given if key not in self.given.asked and dialect.rule(key) is later]

    def apply(self, key: str, rule: Rule | None, value: Raw) -> None:
        """Translate one key. What goes wrong is added to `problems`."""
        outer_key = self.key
        self.key = key
        try:
            if isinstance(rule, str):
                self.set(rule, value)
            elif rule is None:
                self._unknown(key)
            elif value is not None:
                rule(self, value)
        except InputError as error:
            self.problems.append(error.notice)
        except _WRONG_SHAPE:
            name = self.key
            if callable(value):  # a finishing step, which has no value of its own
                name = self.key.partition(".")[0]
                value = None
            self._problem(f"{name} cannot be {self.given.get(plain_key(name), value)!r:.80}.")
        self.key = outer_key

    def section(self, name: str, entry: Mapping[str, Raw], table: Mapping[str, Rule]) -> None:
        """Translate a nested mapping by a table of its own."""
        for key, value in entry.items():
            if value is not None:
                rule = table.get(key) or table.get("*") or refused("truetune has nothing like it", unless=())
                self.apply(f"{name}.{key}", rule, value)

    def get(self, key: str, default: Raw = None) -> Any:
        """Return a key as it was given. What is then set or refused is put down to it."""
        self.key = key
        return self.given.get(key, default)

    def set(self, name: str, raw: Raw) -> None:
        """Give a setting its value. Two keys that give it different ones are a problem."""
        if name in self.fixed:
            return
        try:
            value = self._convert(name, raw)
        except InputError as error:
            prefix = "" if canonical(self.key) == name else f"{self.key}: "
            self._problem(prefix + error.notice.text, name, *error.settings, remedy=error.notice.remedy)
            return
        if self.values.setdefault(name, value) != value:
            both = f"{self._origins.get(name, name)} and {self.key}"
            self._problem(f"{both} both set {name}, to different values. Leave one out.", name)
        self._origins.setdefault(name, self.key)

    def replace(self, name: str, raw: Raw) -> None:
        """Give a setting its value, whatever another key has said."""
        if name not in self.fixed:
            self.values.pop(name, None)
            self.set(name, raw)

    def default(self, **defaults: object) -> None:
        """Take the other trainer's defaults, for what the config leaves open."""
        for name, value in defaults.items():
            if name not in self.values:
                self.key = f"{self.dialect.title}'s default"
                self.set(name, value)
                self._origins.pop(name, None)
                self.defaults.append(name)

    def drop(self, *names: str) -> None:
        """Take back settings that the other trainer would not act on."""
        for name in names:
            if name in self.values and name not in self.fixed:
                del self.values[name]
                if name in self._origins:
                    self.ignored.append(self._origins.pop(name))

    def has(self, *names: str) -> bool:
        """Tell whether one of these settings has been given a value."""
        return any(name in self.values for name in names)

    def refuse(self, why: str, setting: str = "") -> None:
        """Record a problem, unless the command line settles `setting`."""
        if setting not in self.fixed:
            self._problem(f"{self.key}: {why}.")

    def note(self, how: str) -> None:
        """Say how the run differs from the other trainer's."""
        self.notes.append(f"{self.key}: {how}.")

    def find(self, file: Path) -> Path:
        """Other trainers are run from their checkout, whose configs lie some folders down."""
        places = (folder / file for folder in (Path(), *(self.folder / "_").absolute().parents))
        found = next(filter(Path.exists, places), file)
        if found != file:
            self.note(f"there is no {file} here, so {found} is used")
        return found

    def _problem(self, text: str, *settings: str, remedy: str = "") -> None:
        self.problems.append(Notice("bad_setting", text, settings, remedy))

    def _unknown(self, key: str) -> None:
        name = meant(plain_key(key), [*FIELDS, *ALIASES, *self.dialect.table])
        hint = "See truetune train --help, and docs/migrating.md."
        if name:
            hint = f"Did you mean {name}?"
        self._problem(f"Unknown setting {key!r:.80}. {hint}")


def is_on(value: Raw) -> bool:
    """Return whether a value asks for anything. A file's own values come as text."""
    return bool(value) and str(value).lower() not in (*_FALSE, "0.0", "none", "null")


def boolean(translation: Translation, value: Raw) -> bool:
    """Read a value as true or false, or refuse it under its key."""
    if str(value).lower() not in _TRUE + _FALSE:
        raise InputError(f"{translation.key} should be a valid boolean; got {value!r:.80}.")
    return str(value).lower() in _TRUE


def words(value: Raw) -> list[str]:
    """Read a list, or names joined by commas or spaces."""
    entries = value if isinstance(value, list | tuple) else [value]
    return " ".join(map(str, entries)).replace(",", " ").split()


def by_commas(value: Raw) -> list[str]:
    """Read a list, or names joined by commas. A name may hold spaces."""
    if isinstance(value, list | tuple):
        entries = value
    else:
        entries = str(value).split(",")
    return [str(entry).strip() for entry in entries if str(entry).strip()]


def keys(rule: Rule, names: str) -> dict[str, Rule]:
    """Give one rule to several keys, which are separated by spaces."""
    return dict.fromkeys(names.split(), rule)


def ignored(translation: Translation, value: Raw) -> None:
    """Ignore a key that changes nothing in the result."""
    translation.ignored.append(translation.key)


def later(translation: Translation, value: Raw) -> None:
    """Leave a key for one of the dialect's finishing steps to read."""


def refused(why: str, unless: tuple[object, ...] = (), setting: str = "") -> Rule:
    """Return a rule that refuses a key, except at one of the values `unless`, or with none named, when it is off."""

    def rule(translation: Translation, value: Raw) -> None:
        is_allowed = str(value).lower() in (str(each).lower() for each in unless)
        if is_allowed or not (unless or is_on(value)):
            ignored(translation, value)
        else:
            translation.refuse(why, setting)

    return rule


def differs(how: str) -> Rule:
    """Return the rule of a key whose purpose truetune meets in another way."""

    def rule(translation: Translation, value: Raw) -> None:
        if is_on(value):
            translation.note(how)
        else:
            ignored(translation, value)

    return rule


def unless_usual(setting: str, usual: str) -> Rule:
    """Return a rule that sets `setting`, except to the value that it has when it is left open."""

    def rule(translation: Translation, value: Raw) -> None:
        if value != usual:
            translation.set(setting, value)

    return rule


def nested(table: Mapping[str, Rule]) -> Rule:
    """Return the rule of a key whose value is a mapping, with a table of its own."""
    return lambda translation, value: translation.section(translation.key, value, table)


def switch(**settings: object) -> Rule:
    """Return the rule of a key that, when true, stands for these settings."""

    def rule(translation: Translation, value: Raw) -> None:
        if boolean(translation, value):
            for name, implied in settings.items():
                translation.set(name, implied)

    return rule


def secret(variable: str) -> Rule:
    """Return the rule of a key that holds a secret, which belongs in this environment variable."""

    def rule(translation: Translation, value: Raw) -> None:
        raise InputError(
            f"{translation.key} is not a setting, since settings are saved. Set {variable} in the environment."
        )

    return rule
