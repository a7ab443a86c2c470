"""The kinds of row in the table of what combines, and how one is read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

from truetune.config.run_config import FIELDS, RunConfig
from truetune.notices import Notice


class Fact(Enum):
    """Something about a run that is no setting. What a rule says of one waits until it is known."""

    TRAINING = "training"
    SAMPLING = "sampling"
    HELD_OUT = "data to evaluate on"
    TEST_DATA = "test data"
    IMAGES = "images"
    TOKEN_FILES = "Megatron files"
    STORED_QUANTIZED = "a model that is stored quantised"
    STAYS_QUANTIZED = "a model that is stored quantised and cannot be expanded"
    MULTIMODAL = "a multimodal model"
    ROUTERS = "a mixture of experts"
    STACKED_EXPERTS = "stacked experts"
    ROUTER_BIAS = "routers that have a bias"
    NEW_ROWS = "tokens that the model lacks"
    DORA_ADAPTER = "a DoRA adapter"
    EXTENDED_ADAPTER = "an adapter that holds DoRA's lengths, whole modules or token rows"
    ADAPTED_EXPERTS = "an adapter on stacked experts"
    ADAPTED_HEAD = "an adapter on the output layer"


# A fact that is costly to find is a function, which is called only if a rule's subject is in use.
Known = Mapping[Fact, bool | Callable[[], bool]]
# A fact, the name of a setting that is in use, or `name=value`.
Feature = Fact | str
Features = Feature | tuple[Feature, ...]


def each(features: Features) -> tuple[Feature, ...]:
    """Return one feature, or several, as a tuple."""
    if isinstance(features, tuple):
        return features
    return (features,)


def _is_known(feature: Feature, known: Known) -> bool:
    return not isinstance(feature, Fact) or feature in known


def _holds(feature: Feature, config: RunConfig, known: Known) -> bool:
    if isinstance(feature, Fact):
        found = known[feature]
        return found() if callable(found) else found
    name, _, wanted = feature.partition("=")
    value = config.value(name)
    if wanted:
        return wanted == (f"{value:g}" if isinstance(value, float) else str(value).lower())
    if FIELDS[name].default is None:  # there, 0 and false turn a thing off
        return bool(value)
    return value != FIELDS[name].default


def _first_held(features: Features, config: RunConfig, known: Known) -> Feature | None:
    return next((feature for feature in each(features) if _holds(feature, config, known)), None)


def _words(feature: Feature) -> str:
    if isinstance(feature, Fact):
        return feature.value
    return feature.replace("=", " ")


def _opening(feature: Feature) -> str:
    """Word a feature for the start of a sentence. A setting keeps its case."""
    if isinstance(feature, Fact):
        return feature.value[0].upper() + feature.value[1:]
    return _words(feature)


def _setting_names(*features: Feature) -> tuple[str, ...]:
    return tuple(feature.partition("=")[0] for feature in features if isinstance(feature, str))


@dataclass(frozen=True)
class Rule:
    """A row of the table. It ties any one of `subjects` to `others`.

    Attributes:
        why: The reason, as a clause. It appears in the message and in the docs.
        remedy: What to do, with settings in backticks as in a `Notice`.
        when: The row counts only if all of these hold.
        unless: The row does not count if one of these holds.
    """

    relation: ClassVar[str]  # between the two, in the docs

    subjects: Features
    others: Features
    why: str = ""
    remedy: str = ""
    when: Features = ()
    unless: Features = ()

    @property
    def features(self) -> tuple[Feature, ...]:
        return (*each(self.subjects), *each(self.others), *each(self.when), *each(self.unless))

    def apply(self, config: RunConfig, known: Known) -> Notice | None:
        """Return what is to be said, if the row concerns this run."""
        conditions = (*each(self.others), *each(self.when), *each(self.unless))
        if not all(_is_known(feature, known) for feature in conditions):
            return None
        if not all(_holds(feature, config, known) for feature in each(self.when)):
            return None
        subjects = tuple(feature for feature in each(self.subjects) if _is_known(feature, known))
        subject = _first_held(subjects, config, known)
        if subject is None or _first_held(self.unless, config, known):
            return None
        return self._notice(subject, _first_held(self.others, config, known))

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        """`other` is the first of `others` that holds."""
        raise NotImplementedError


class Excludes(Rule):
    """A subject is refused beside any of the others."""

    relation = "excludes"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is None:
            return None
        text = f"{_opening(subject)} and {_words(other)} cannot be used together."
        if self.why:
            text = f"{_opening(subject)} cannot be used with {_words(other)}: {self.why}."
        return Notice("settings_conflict", text, _setting_names(subject, other), self.remedy or "Leave one out.")


class Needs(Rule):
    """A subject is refused with none of the others."""

    relation = "needs"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is not None:
            return None
        needed = " or ".join(map(_words, each(self.others)))
        text = f"{_opening(subject)} has no effect without {needed}."
        if self.why:
            text = f"{_opening(subject)} needs {needed}: {self.why}."
        remedy = self.remedy or f"Set `{each(self.others)[0]}`, or leave `{_setting_names(subject)[0]}` out."
        return Notice("setting_needed", text, _setting_names(subject), remedy)


class TurnsOn(Rule):
    """A subject turns on the other, which it cannot do without."""

    relation = "turns on"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is not None:
            return None
        (switch,) = each(self.others)
        text = f"{_words(switch)} is turned on for {_words(subject)}: {self.why}."
        return Notice("setting_turned_on", text, _setting_names(switch, subject))


class SetsAside(Rule):
    """A subject cannot run on the other, an engine. Another engine, which makes the same update, takes its place."""

    relation = "sets aside"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is None:
            return None
        text = f"{_words(other)} is set aside for {_words(subject)}: {self.why}."
        return Notice("setting_set_aside", text, _setting_names(other, subject))


class IgnoredWithout(Rule):
    """A subject has no effect with none of the others. That is said and not refused, since stored runs hold it."""

    relation = "is ignored without"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is not None:
            return None
        return Notice("setting_ignored", f"{_words(subject)} is ignored: {self.why}.", _setting_names(subject))


class IgnoredWith(Rule):
    """A subject has no effect beside any of the others. That is said, too."""

    relation = "is ignored with"

    def _notice(self, subject: Feature, other: Feature | None) -> Notice | None:
        if other is None:
            return None
        return Notice("setting_ignored", f"{_words(subject)} is ignored: {self.why}.", _setting_names(subject))
