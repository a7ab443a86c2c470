"""How a dialect's table is applied. Each key is translated, ignored as harmless, or refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from truetune.config.dialects.spelling import canonical, is_setting, meant, plain_key
from truetune.config.run_config import ALIASES, FIELDS
from truetune.errors import InputError

# The setting that a key becomes, or a function of the key's value.
Rule = str | Callable[["Translation", Any], None]
Convert = Callable[[str, Any], Any]

_TRUE, _FALSE = ("true", "yes", "on", "1", "t", "y"), ("false", "no", "off", "0", "f", "n")


@dataclass(frozen=True)
class Dialect:
    title: str
    table: Mapping[str, Rule]  # a key with `*` is a pattern; truetune's own settings need no entry
    finish: Sequence[Callable[["Translation"], None]] = ()  # for what depends on several keys
    own_flags: tuple[str, ...] = ()  # truetune's names that keep this trainer's meaning on the command line too
    blank_is_absent: bool = True  # else a key with no value takes back what an earlier layer of settings said

    def rule(self, key: str) -> Rule | None:
        if key in self.table:
            return self.table[key]
        if is_setting(key):
            return canonical(key)
        return next((rule for name, rule in self.table.items() if "*" in name and fnmatchcase(key, name)), None)


class _Given(dict[str, Any]):
    """Knows which keys were asked for, so that one that no step reads is named as ignored."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.asked: set[object] = set()

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)


class Translation:
    """One config's keys as checked settings. `fixed` holds those that the command line has set, which stay."""

    def __init__(
        self, dialect: Dialect, given: Mapping[str, Any], convert: Convert, fixed: Mapping[str, Any], folder: Path
    ) -> None:
        self.dialect, self.folder, self.fixed, self._convert = dialect, folder, fixed, convert
        self.given = _Given({plain_key(key): value for key, value in given.items() if value is not None})
        self.blank = {plain_key(key) for key, value in given.items() if value is None}
        self.values: dict[str, Any] = dict(fixed)
        self.packs = False  # the other trainer would fill each sequence with rows
        self.ignored: list[str] = []
        self.defaults: list[str] = []
        self.notes: list[str] = []
        self.problems: list[str] = []
        self.key, self._origins = "", dict[str, str]()
        for key, value in given.items():
            if value is not None or not dialect.blank_is_absent:
                self.apply(key, dialect.rule(plain_key(key)), value)
        for step in dialect.finish:
            self.apply("", lambda t, step: step(t), step)
        self.ignored += [key for key in self.given if key not in self.given.asked and dialect.rule(key) is later]

    def apply(self, key: str, rule: Rule | None, value: Any) -> None:
        outer, self.key = self.key, key
        try:
            if isinstance(rule, str):
                self.set(rule, value)
            elif rule is None:
                self._unknown(key)
            elif value is not None:
                rule(self, value)
        except InputError as error:
            self.problems.append(str(error))
        except (
            TypeError,
            ValueError,
            AttributeError,
            LookupError,
            ArithmeticError,
            OSError,
        ):  # a value of another shape
            name = self.key.partition(".")[0] if callable(value) else self.key  # a finishing step has no value
            shown = self.given.get(plain_key(name), None if callable(value) else value)
            self.problems.append(f"{name} cannot be {shown!r:.80}.")
        self.key = outer

    def section(self, name: str, entry: Mapping[str, Any], table: Mapping[str, Rule]) -> None:
        """A nested mapping, with a table of its own."""
        for key, value in entry.items():
            if value is not None:
                rule = table.get(key) or table.get("*") or refused("truetune has nothing like it", unless=())
                self.apply(f"{name}.{key}", rule, value)

    def get(self, key: str, default: Any = None) -> Any:
        """A key as it was given. What is then set or refused is put down to it."""
        self.key = key
        return self.given.get(key, default)

    def set(self, name: str, raw: Any) -> None:
        if name in self.fixed:
            return
        try:
            value = self._convert(name, raw)
        except InputError as error:
            self.problems.append(str(error) if canonical(self.key) == name else f"{self.key}: {error}")
            return
        if self.values.setdefault(name, value) != value:
            both = f"{self._origins.get(name, name)} and {self.key}"
            self.problems.append(f"{both} both set {name}, to different values. Leave one out.")
        self._origins.setdefault(name, self.key)

    def replace(self, name: str, raw: Any) -> None:
        if name not in self.fixed:
            self.values.pop(name, None)
            self.set(name, raw)

    def default(self, **defaults: Any) -> None:
        """The other trainer's defaults, for what the config leaves open."""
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
                self.ignored += [self._origins.pop(name)] if name in self._origins else []

    def refuse(self, why: str, setting: str = "") -> None:
        """A problem, unless the command line settles `setting`."""
        if setting not in self.fixed:
            self.problems.append(f"{self.key}: {why}.")

    def note(self, how: str) -> None:
        """Say how the run differs from the other trainer's."""
        self.notes.append(f"{self.key}: {how}.")

    def find(self, file: Path) -> Path:
        """Other trainers are run from their checkout, whose configs lie some folders down."""
        places = (folder / file for folder in (Path(), *(self.folder / "_").absolute().parents))
        if (found := next(filter(Path.exists, places), file)) != file:
            self.note(f"there is no {file} here, so {found} is used")
        return found

    def _unknown(self, key: str) -> None:
        name = meant(plain_key(key), [*FIELDS, *ALIASES, *self.dialect.table])
        hint = f"Did you mean {name}?" if name else "See truetune train --help, and docs/migrating.md."
        self.problems.append(f"Unknown setting {key!r:.80}. {hint}")


def is_on(value: Any) -> bool:
    """Whether a value asks for anything. A file's own values come as text."""
    return bool(value) and str(value).lower() not in (*_FALSE, "0.0", "none", "null")


def boolean(t: Translation, value: Any) -> bool:
    if str(value).lower() not in _TRUE + _FALSE:
        raise InputError(f"{t.key} should be a valid boolean; got {value!r:.80}.")
    return str(value).lower() in _TRUE


def words(value: Any) -> list[str]:
    """A list, or names joined by commas or spaces."""
    return " ".join(map(str, value if isinstance(value, list | tuple) else [value])).replace(",", " ").split()


def by_commas(value: Any) -> list[str]:
    """A list, or names joined by commas. A name may hold spaces."""
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    return [name for entry in entries if (name := str(entry).strip())]


def keys(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def ignored(t: Translation, value: Any) -> None:
    t.ignored.append(t.key)


def later(t: Translation, value: Any) -> None:
    """One of the dialect's finishing steps reads this key."""


def refused(why: str, unless: tuple[Any, ...] = (), setting: str = "") -> Rule:
    """A key that would change the result. It passes at one of the values `unless`, or with none named, when off."""

    def rule(t: Translation, value: Any) -> None:
        harmless = str(value).lower() in (str(each).lower() for each in unless) if unless else not is_on(value)
        t.ignored.append(t.key) if harmless else t.refuse(why, setting)

    return rule


def differs(how: str) -> Rule:
    """A key whose purpose truetune meets in another way."""
    return lambda t, value: t.note(how) if is_on(value) else t.ignored.append(t.key)


def switch(**settings: Any) -> Rule:
    """A key that, when true, stands for these settings."""

    def rule(t: Translation, value: Any) -> None:
        for name, implied in settings.items() if boolean(t, value) else ():
            t.set(name, implied)

    return rule


def secret(variable: str) -> Rule:
    def rule(t: Translation, value: Any) -> None:
        raise InputError(f"{t.key} is not a setting, since settings are saved. Set {variable} in the environment.")

    return rule
