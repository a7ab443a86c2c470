"""Put an answer in a form that math-verify reads whole. Left to itself, it takes `2\\sqrt{5}` for 2."""

import math
import re
from typing import NamedTuple

from truetune.rl.rewards.math_units import split_unit

_DELIMITED = re.compile(r"(?<![\\\d])\$(?:\\.|[^$\\])+\$(?!\d)|(?<!\\)\\[(\[]", re.DOTALL)
_WHOLLY_DELIMITED = re.compile(r"\$+((?:\\\$|[^$])+?)\$+|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]", re.DOTALL)
_IN_DELIMITERS = re.compile(
    r"\$\$[^$]+\$\$|(?<![\\\d])\$(?:\\.|[^$\\])+\$(?!\d)|(?<!\\)\\[(\[].{1,999}?\\[)\]]", re.DOTALL
)
_TEXT_COMMAND = r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}"
_LATEX_WORDS = re.compile(rf"{_TEXT_COMMAND}|\\(?:operatorname|begin|end)\s*\{{[^{{}}]*\}}|\\[A-Za-z]+")
_FUNCTIONS = r"pi|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"
_MATH_WORDS = re.compile(rf"\b(?:and|or|sqrt|mod|inf|infinity|[abcxyz]{{2,3}}|{_FUNCTIONS})\b")
_WORD = r"(?<![\w\\])[^\W\d_]{2,}"
_PROSE = re.compile(rf"{_WORD}(?::|[,.!?]?\s+(?:[\w$*]|-\d))")
_NAME = re.compile(r"(?=.*[aeiouAEIOU])[A-Za-z]{2,}")  # a word, and no product of its letters

_NUMBER = r"-?\d+(?:\.\d+)?"
_QUANTITY = rf"({_NUMBER}) *(?:\\text\{{[A-Za-z ]+\}}|[A-Za-z]{{2,}}\b),? *(?:and )?"  # as in 2 hours 30 minutes
_SCIENTIFIC = re.compile(rf"(?<![\w.])({_NUMBER})[eE]([+-]?\d{{1,4}})\b")
_TIMES_TEN = re.compile(rf"(?<![\d.])({_NUMBER})\s*(?:\\times|\\cdot|[×x*])\s*10\^[{{(]?([+-]?\d+)[}})]?")
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,?\\[,;! ]|\{,\}|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_MINUS = re.compile("\u2212|(?<!\\w)\u2013(?=\\d)")
_MIXED_NUMBER = re.compile(r"(-?\d+) (\d+)/(\d+)")
_REPEATING = re.compile(r"(-?)(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
_CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)")
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_LAST_WITH_COLONS = re.compile(r"(?<![\d.:])\d+(?::\d+)+(?=\D*$)")
_SYMBOLS = str.maketrans(
    {"°": r"^\circ ", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "²": "^2", "³": "^3"}
)


class MathText(NamedTuple):
    """An answer as math-verify is to get it."""

    text: str
    is_latex: bool  # it is one expression, with no delimiters. Otherwise it is prose that may hold one.
    unit: str = ""  # that was taken off the text

    def with_unit_as_variable(self) -> "MathText":
        """Return the other reading of `2 m`. A unit that is no letter or two has none."""
        if not re.fullmatch("[A-Za-z]{1,2}", self.unit):
            return self
        return MathText(f"{self.text} {self.unit}", is_latex=True)


def with_plain_numbers(text: str) -> str:
    """Return the text with ASCII minus signs, and no typesetting between a number's thousands."""
    return _THOUSANDS_MARK.sub("", _MINUS.sub("-", text))


def as_latex(text: str) -> MathText | None:
    """Data sets write an answer as bare LaTeX, and so does a model that has learned from them. None for prose."""
    text = text.strip().removesuffix(".").strip("* ").removesuffix(".")
    delimited = _WHOLLY_DELIMITED.fullmatch(text)
    if delimited:
        return _expression(delimited[1] or delimited[2])
    if _DELIMITED.search(text) or ("\n" in text and "\\begin" not in text):
        return None
    if re.fullmatch(r"[A-Za-z]{2,} [A-Za-z]{2,}", text) and not _MATH_WORDS.search(text):  # as in "no solution"
        return MathText(f"\\text{{{text}}}", is_latex=True)
    expression = _expression(text)
    if not expression.text or _PROSE.search(_MATH_WORDS.sub("+", _LATEX_WORDS.sub("+", expression.text))):
        return None
    return expression


def leading_latex(text: str) -> MathText | None:
    """Return the expression that a sentence starts with, unless the sentence goes on to compute another."""
    leading = _PROSE.split(text, maxsplit=1)[0].rstrip(" ,(")
    if "=" in text or not re.search(r"\d", leading):
        return None
    return as_latex(leading)


def as_prose(text: str) -> MathText:
    """Write a text's numbers so that math-verify reads them whole.

    In prose, math-verify would read `1e-5`, `2 x 10^{-5}` and `12:30` as one of their numbers.
    """
    if not _DELIMITED.search(text):
        text = _SCIENTIFIC.sub(_as_power_of_ten, text)
        text = _TIMES_TEN.sub(lambda number: f"${_as_power_of_ten(number)}$", text)
        text = _LAST_WITH_COLONS.sub(r"$\g<0>$", text)
    return MathText(_IN_DELIMITERS.sub(_rewritten, text), is_latex=False)


def _rewritten(delimited: re.Match[str]) -> str:
    inner = _WHOLLY_DELIMITED.fullmatch(delimited[0])
    if inner is None:
        return delimited[0]
    latex = inner[1] or inner[2]
    return delimited[0].replace(latex, _expression(latex).text, 1)


def _expression(text: str) -> MathText:
    wrapped = re.fullmatch(_TEXT_COMMAND, text)
    if wrapped and re.match(r"\W*\d", wrapped[1]):
        text = wrapped[1].strip()
    if re.fullmatch(f"(?:{_QUANTITY}){{2,}}", text) and not _MATH_WORDS.search(text.replace(" and ", " ")):
        return MathText(f"({', '.join(re.findall(_QUANTITY, text))})", is_latex=True)
    amount, unit = split_unit(_in_latex_notation(text), _MATH_WORDS)
    return MathText(_as_one_value(amount.strip()), is_latex=True, unit=unit)


def _in_latex_notation(text: str) -> str:
    text = re.sub(r"\\?[$€£¥₹]|\\!", "", text).translate(_SYMBOLS).replace("**", "^").strip()
    text = re.sub(r"\\math(?:rm|bf|it)\{([eijk])\}", r" \1", text)
    text = re.sub(r"(?<=\d)i\b", " i", text)  # math-verify takes an i for complex only if it stands apart
    text = re.sub(r"(?:√\s*|(?<!\\)sqrt(?=\())(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    return re.sub(rf"(?<![\\A-Za-z{{])({_FUNCTIONS})\b", r"\\\1", text)


def _as_one_value(text: str) -> str:
    """Rewrite the values that LaTeX would read as arithmetic on their parts."""
    if _SPACED_THOUSANDS.fullmatch(text):
        return text.replace(" ", "")
    if number := _SCIENTIFIC.fullmatch(text):  # as JSON writes one; within LaTeX, e is Euler's
        return _as_power_of_ten(number)
    if mixed := _MIXED_NUMBER.fullmatch(text):
        return mixed.expand(r"\1\\frac{\2}{\3}")
    if repeating := _REPEATING.fullmatch(text):
        sign, whole, fixed, period = repeating.groups()
        tail = f"\\frac{{{period}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
        return f"{sign}(\\frac{{{whole or 0}{fixed}}}{{1{'0' * len(fixed)}}} + {tail})"
    if clock := _CLOCK.fullmatch(text):
        return _time_or_ratio(int(clock[1]), clock[2])
    if _DATE.fullmatch(text):
        return str(tuple(int(part) for part in re.split("[-/]", text)))
    if text.count(":") > 1 and "," not in text:
        return f"({text.replace(':', ', ')})"
    if _NAME.fullmatch(text) and not _MATH_WORDS.search(text):
        return f"\\text{{{text}}}"
    return text


def _time_or_ratio(hours: int, minutes: str) -> str:
    """A ratio is given in its lowest terms, so `5:12` may be one, and `12:30` is not."""
    if minutes == "00":
        return str(hours)
    if math.gcd(hours, int(minutes)) == 1 and not minutes.startswith("0"):
        return f"{hours}:{minutes}"
    return f"\\text{{{hours}h{minutes}}}"


def _as_power_of_ten(number: re.Match[str]) -> str:
    return f"{number[1]} \\times 10^{{{int(number[2])}}}"
