"""Take the unit off an answer, and tell whether two units contradict each other.

math-verify's own removal of units also takes a last variable, so that to it `2m` is 2.
"""

import re

# By what they measure: each entry is the spellings of one unit.
_MEASURES = {
    "length": (
        "mm|millimet(?:er|re)s?",
        "cm|centimet(?:er|re)s?",
        "m|met(?:er|re)s?",
        "km|kmh|kph|kilomet(?:er|re)s?",
        "inch|inches",
        "ft|foot|feet",
        "yd|yards?",
        "mi|mph|miles?",
    ),
    "time": ("s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "yrs?|years?"),
    "mass": ("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?"),
    "volume": ("ml|millilit(?:er|re)s?", "l|lit(?:er|re)s?", "gal|gallons?"),
    "money": ("dollars?", "cents?"),
    "direction": ("north", "south", "east", "west"),
    "change": ("increase|more|gain|profit", "decrease|less|fewer|loss"),
    "half of the day": ("am", "pm"),
    "base": tuple(f"base_{base}" for base in range(2, 17)),
}
_MULTIPLES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_SPACE = r"(?:\s|~|\\[,;:! ])"
_POWER = r"(?:\^\{?-?\d\}?)?"
_TEXT = rf"\\(?:text\w*|mbox|mathrm)\s*\{{(?!\s*(?:and|or)\b)(?:[^{{}}\d]|(?<=\^)\d)+\}}{_POWER}"
_PER = rf"{_POWER}(?:/[A-Za-z]+{_POWER})?"
_ENDS_AN_ENTRY = r"(?=\s*(?:[,;)]|\\text\{\s*(?:and|or)\b|$))"
_TEXTS = rf"{_TEXT}(?:(?:{_SPACE}|/|\\cdot){{0,9}}{_TEXT}){{0,9}}"
_AFTER_A_NUMBER = r"(?:(?<=[\d})%])|(?<=\\pi)|(?<=\\circ))"
_KNOWN = rf"(?=[A-Za-z./]{{2}})(?:{'|'.join(unit for units in _MEASURES.values() for unit in units)}|[ap]\.m)"
_IN_TEXT = re.compile(rf"{_AFTER_A_NUMBER}{_SPACE}{{0,9}}({_TEXTS}){_ENDS_AN_ENTRY}")
_KNOWN_IN_TEXT = re.compile(rf"(?<=\w){_SPACE}{{0,9}}(\\text\{{\s*{_KNOWN}\}}{_POWER})$")
_IN_WORDS = re.compile(r"(?:(?<=\d)|(?<=[})%])(?!\s+\w\w$))((?:\s+[^\W\d_]{2,}(?:/\w+)?)+)$")
_ABBREVIATED = re.compile(rf"{_AFTER_A_NUMBER}{_SPACE}{{0,9}}({_KNOWN}{_PER})$", re.IGNORECASE)
# Beside a lone number, these are a unit or an ordinal's ending. Anywhere else they are variables.
_LETTERS = re.compile(
    rf"(?:\w\s*=\s*)?-?[\d.,]+(?:\s*\^\{{?\\circ\}}?)?(st|nd|rd|th|(?<!\d)[CF]|{_SPACE}+[msghlLCFKNJVW]{_PER})"
)
_BASE = re.compile(r"(-?[\d.]+)_\{?(\d+)\}?")
_MARKUP = re.compile(r"\\[A-Za-z]+|\\.|[{}~.]")


def split_unit(latex: str, math_words: re.Pattern[str]) -> tuple[str, str]:
    """Return an answer's amount, and its unit as plain words, or "". `math_words` finds words that are no unit."""
    based = _BASE.fullmatch(latex)
    if based:
        return based[1], f"base_{based[2]}"
    units = _IN_TEXT.findall(latex)
    if units:
        return _with_multiple(_IN_TEXT.sub("", latex), units[-1])
    words = _IN_WORDS.search(latex)
    if words and not math_words.search(words[1]):
        return _with_multiple(latex[: words.start()], words[1])
    known = _ABBREVIATED.search(latex) or _KNOWN_IN_TEXT.search(latex)
    if known:
        return _with_multiple(latex[: known.start()], known[1])
    letters = _LETTERS.fullmatch(latex)
    if letters:
        return _with_multiple(latex[: letters.start(1)], letters[1])
    return latex, ""


def units_conflict(one: str, other: str) -> bool:
    """Return whether they name different measures, as hours and minutes or grams do. Apples and fruits do not."""
    if None not in (_alone(one), _alone(other)):
        return _alone(one) != _alone(other)
    for units in _MEASURES.values():
        named = {_first_named(one, units), _first_named(other, units)}
        if len(named - {None}) > 1:
            return True
    return False


def _alone(text: str) -> str | None:
    """Return the unit that is all of `text`."""
    return next((unit for units in _MEASURES.values() for unit in units if re.fullmatch(unit, text.lower())), None)


def _first_named(text: str, units: tuple[str, ...]) -> str | None:
    words = re.findall(r"\w+", text.lower())
    return next((unit for word in words for unit in units if re.fullmatch(unit, word)), None)


def _with_multiple(amount: str, written: str) -> tuple[str, str]:
    """A word such as `million` belongs to the amount."""
    unit = _MARKUP.sub("", written).strip()
    word = unit.partition(" ")[0].lower()
    if word == "percent":
        return f"{amount}\\%", unit
    if word in _MULTIPLES:
        return f"{amount} \\times 10^{{{_MULTIPLES[word]}}}", unit
    return amount, unit
