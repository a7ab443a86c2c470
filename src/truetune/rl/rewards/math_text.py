"""Put an answer in a form that math-verify reads whole. Left to itself, it takes `2\\sqrt{5}` for 2."""

import re
from typing import NamedTuple

_DELIMITED = re.compile(r"(?<![\\\d])\$(?:\\.|[^$\\])+\$(?!\d)|(?<!\\)\\[(\[]", re.DOTALL)
_WHOLLY_DELIMITED = re.compile(r"\$+((?:\\\$|[^$])+?)\$+|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]", re.DOTALL)
_TEXT_COMMAND = r"\\(?:text\w*|mbox|mathrm)\s*\{([^{}]*)\}"
_LATEX_WORDS = re.compile(rf"{_TEXT_COMMAND}|\\(?:operatorname|begin|end)\s*\{{[^{{}}]*\}}|\\[A-Za-z]+")
_FUNCTIONS = r"pi|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp"
_MATH_WORDS = re.compile(rf"\b(?:and|or|sqrt|mod|inf|[abcxyz]{{2,3}}|{_FUNCTIONS})\b")
_WORD = r"(?<![\w\\])[^\W\d_]{2,}"
_PROSE = re.compile(rf"{_WORD}(?::|[,.!?]?\s+(?:[\w$*]|-\d))")
_UNIT = re.compile(rf"(?<=[\d}})%])(?:\s+{_WORD}(?:/\w+)?)+$")
_MULTIPLES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_NUMBER = r"-?\d+(?:\.\d+)?"
_QUANTITY = rf"({_NUMBER}) *(?:\\text\{{[A-Za-z ]+\}}|[A-Za-z]{{2,}}\b),? *(?:and )?"  # as in 2 hours 30 minutes
_SCIENTIFIC = re.compile(rf"(?<![\w.])({_NUMBER})[eE]([+-]?\d{{1,3}})\b")
_TIMES_TEN = re.compile(rf"(?<![\d.])({_NUMBER})\s*(?:\\times|\\cdot|[×x*])\s*10\^[{{(]?([+-]?\d+)[}})]?")
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,?\\[,;! ]|\{,\}|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_MINUS = re.compile("\u2212|(?<!\\w)\u2013(?=\\d)")
_SYMBOLS = str.maketrans({"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "²": "^2", "³": "^3"})


class MathText(NamedTuple):
    text: str
    is_latex: bool  # it is one expression, with no delimiters. Otherwise it is prose that may hold one.


def with_plain_numbers(text: str) -> str:
    """Return the text with ASCII minus signs, and no typesetting between a number's thousands."""
    return _THOUSANDS_MARK.sub("", _MINUS.sub("-", text))


def as_latex(text: str) -> MathText | None:
    """Data sets write an answer as bare LaTeX, and so does a model that has learned from them. None for prose."""
    text = text.strip().removesuffix(".").strip("* ").removesuffix(".")
    delimited = _WHOLLY_DELIMITED.fullmatch(text)
    if delimited:
        return MathText(delimited[1] or delimited[2], is_latex=True)
    if _DELIMITED.search(text) or ("\n" in text and "\\begin" not in text):
        return None
    if re.fullmatch(r"[A-Za-z]{2,} [A-Za-z]{2,}", text) and not _MATH_WORDS.search(text):  # as in "no solution"
        return MathText(f"\\text{{{text}}}", is_latex=True)
    text = _without_units(text)
    if not text or _PROSE.search(_MATH_WORDS.sub("+", _LATEX_WORDS.sub("+", text))):
        return None
    return MathText(_in_latex_notation(text), is_latex=True)


def leading_latex(text: str) -> MathText | None:
    """Return the expression that a sentence starts with, unless the sentence goes on to compute another."""
    leading = _PROSE.split(text, maxsplit=1)[0].rstrip(" ,(")
    if "=" in text or not re.search(r"\d", leading):
        return None
    return as_latex(leading)


def as_prose(text: str) -> MathText:
    """In prose, math-verify would read `1e-5` and `2 x 10^{-5}` as their first number."""
    if not _DELIMITED.search(text):
        text = _SCIENTIFIC.sub(_as_power_of_ten, text)
        text = _TIMES_TEN.sub(lambda number: f"${_as_power_of_ten(number)}$", text)
    return MathText(text, is_latex=False)


def _without_units(text: str) -> str:
    wrapped = re.fullmatch(_TEXT_COMMAND, text)
    if wrapped and re.match(r"\W*\d", wrapped[1]):
        text = wrapped[1].strip()
    if re.fullmatch(f"(?:{_QUANTITY}){{2,}}", text) and not _MATH_WORDS.search(text.replace(" and ", " ")):
        return f"({', '.join(re.findall(_QUANTITY, text))})"
    unit = _UNIT.search(text)
    if unit is None or _MATH_WORDS.search(unit[0]):
        return text
    amount = text[: unit.start()]
    word = unit[0].split()[0].lower()
    if word == "percent":
        return f"{amount}\\%"
    if word in _MULTIPLES:
        return f"{amount} \\times 10^{{{_MULTIPLES[word]}}}"
    return amount


def _in_latex_notation(text: str) -> str:
    text = re.sub(r"\\?[$€£¥₹]", "", text).translate(_SYMBOLS).replace("**", "^")
    text = re.sub(r"(?:√\s*|(?<!\\)sqrt(?=\())(\d+|\w|\([^()]*\))", r"\\sqrt{\1}", text)
    text = re.sub(rf"(?<![\\A-Za-z{{])({_FUNCTIONS})\b", r"\\\1", text)
    if _SPACED_THOUSANDS.fullmatch(text):
        return text.replace(" ", "")
    number = _SCIENTIFIC.fullmatch(text)  # as JSON writes one; within LaTeX, e is Euler's
    return _as_power_of_ten(number) if number else text


def _as_power_of_ten(number: re.Match[str]) -> str:
    return f"{number[1]} \\times 10^{{{int(number[2])}}}"
