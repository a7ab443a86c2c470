"""Find the answer in a completion or a reference: past its reasoning, and at its last final-answer mark."""

import re
from typing import NamedTuple

from truetune.data.rendering.turns import END_THINK, THINK

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_GSM8K_MARK = re.compile(r"(?<!#)####(?!#)\s*(.*)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_BOXES = re.compile(r"(?:[\s,$]|\\[()\[\]]|\\q?quad|(?:\\text\{\s*)?(?:and|or)(?:\s*\})?)*")
_PHRASE = re.compile(r"\banswer(?:\**\s+is\b\**:?|\**:)[\s*]*(.*)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\.\**\s|[;!]\s+[A-Za-z]{2}")
_NUMBERED_HEADING = re.compile(r"\**\d+[.):]\**\s+\**[^\W\d]")

_DELIMITED = re.compile(r"(?<![\\\d])\$.+?(?<!\\)\$(?!\d)|(?<!\\)\\[(\[]", re.DOTALL)
_WHOLLY_DELIMITED = re.compile(r"\$+((?:\\\$|[^$])+?)\$+|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]", re.DOTALL)
_LATEX_WORDS = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+")
_MATH_WORDS = re.compile(r"\b(?:and|or|pi|sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|mod|inf)\b")
_WORD = r"(?<![\w\\])[^\W\d_]{2,}"
_PROSE = re.compile(rf"{_WORD}(?::|[,.!?]?\s+(?:[\w$*]|-\d))")
_UNIT = re.compile(rf"(?<=[\d}})%])(?:\s+{_WORD}(?:/\w+)?)+$")

_SCIENTIFIC = re.compile(r"(-?\d+(?:\.\d+)?)[eE]([+-]?\d{1,3})")
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,?\\[,;! ]|\{,\}|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_MINUS = re.compile("\u2212|(?<!\\w)\u2013(?=\\d)")


class MathText(NamedTuple):
    text: str
    is_latex: bool  # it is one expression, with no delimiters. Otherwise it is prose that may hold one.


def without_reasoning(completion: str) -> str:
    """Return what follows the reasoning. Reasoning that never ends is no answer, and a mark in quotes is text."""
    text = completion.strip()
    if not text.startswith(THINK):
        text = _after_unopened_reasoning(text)
    while text.startswith(THINK):
        text = text.partition(END_THINK)[2].strip()
    return text


def _after_unopened_reasoning(text: str) -> str:
    for mark in reversed(list(re.finditer(END_THINK, text))):
        is_quoted = any(text.count(quote, 0, mark.start()) % 2 for quote in '"`')
        if not is_quoted:
            return text[mark.end() :].strip()
    return text


def final_text(text: str) -> str:
    """Return what the last `<answer>` block or GSM8K's `####` marks, or else the whole text."""
    text = _in_answer_tags(text)
    mark = _last_gsm8k_mark(text)
    return mark[1].strip() if mark else text


def final_math(text: str) -> MathText:
    """Return the part of a text that gives its answer. A mark settles that, whatever text follows it."""
    text = _in_answer_tags(text)
    text = _THOUSANDS_MARK.sub("", _MINUS.sub("-", text))
    mark = _last_gsm8k_mark(text)
    if mark and not _BOX.search(text, mark.start()):
        return _marked(_first_sentence(mark[1]))
    boxed = _last_boxes(text)
    if boxed is not None:
        return _marked(boxed)
    stated = [_first_sentence(line) for line in _PHRASE.findall(text)]
    if stated and (re.search(r"[\d$\\]", stated[-1]) or _as_latex(stated[-1])):
        return _marked(stated[-1])
    return _as_latex(text) or MathText(_with_delimited_exponents(text), is_latex=False)


def _in_answer_tags(text: str) -> str:
    blocks = _TAGGED.findall(text)
    return blocks[-1].strip() if blocks else text


def _last_gsm8k_mark(text: str) -> re.Match[str] | None:
    """Markdown's headings look the same. Those have more text after them, and start with a word or its number."""
    for mark in reversed(list(_GSM8K_MARK.finditer(text))):
        ends_the_text = not text[mark.end() :].strip()
        starts_with_math = re.match(r"\W*\d|\**[$\\(]", mark[1]) and not _NUMBERED_HEADING.match(mark[1])
        if ends_the_text or starts_with_math:
            return mark
    return None


def _last_boxes(text: str) -> str | None:
    """Return the last box's content, with that of the boxes which are listed just before it."""
    contents: list[str] = []
    end = 0
    for opening in _BOX.finditer(text):
        if opening.start() < end:
            continue
        closing = _closing_brace(text, opening.end())
        if closing is None:
            break
        if not _BETWEEN_BOXES.fullmatch(text, end, opening.start()):
            contents = []
        contents.append(text[opening.end() : closing].strip())
        end = closing + 1
    return ", ".join(dict.fromkeys(contents)) if contents else None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _first_sentence(line: str) -> str:
    return _SENTENCE_END.split(line, maxsplit=1)[0]


def _marked(text: str) -> MathText:
    """In prose, the word `answer` makes math-verify take the first expression, and not the last."""
    latex = _as_latex(" ".join(text.split()))
    if latex:
        return latex
    leading = _PROSE.split(text, maxsplit=1)[0].rstrip(" ,(")
    if "=" not in text and re.search(r"\d", leading) and (latex := _as_latex(leading)):
        return latex
    return MathText(f"answer: {_with_delimited_exponents(text)}", is_latex=False)


def _as_latex(text: str) -> MathText | None:
    """Data sets write an answer as bare LaTeX, and so does a model that has learned from them. None for prose."""
    text = text.strip().removesuffix(".").strip("* ").removesuffix(".")
    if delimited := _WHOLLY_DELIMITED.fullmatch(text):
        return MathText(delimited[1] or delimited[2], is_latex=True)
    if _DELIMITED.search(text) or ("\n" in text and "\\begin" not in text):
        return None
    unit = _UNIT.search(text)
    if unit and not _MATH_WORDS.search(unit[0]):
        text = text[: unit.start()] + "\\%" * ("percent" in unit[0])
    if not text or _PROSE.search(_MATH_WORDS.sub("+", _LATEX_WORDS.sub("+", text))):
        return None
    text = re.sub(r"\\?[$€£¥₹]", "", text)
    if _SPACED_THOUSANDS.fullmatch(text):
        text = text.replace(" ", "")
    if number := _SCIENTIFIC.fullmatch(text):  # as JSON writes a number; in LaTeX, e is Euler's
        text = _as_power_of_ten(number)
    return MathText(text, is_latex=True)


def _with_delimited_exponents(prose: str) -> str:
    """In prose, math-verify would read `1e-5` and `2 x 10^{-5}` as their first number."""
    if _DELIMITED.search(prose):
        return prose
    prose = re.sub(rf"(?<![\w.]){_SCIENTIFIC.pattern}\b", _as_power_of_ten, prose)
    power = r"(-?\d+(?:\.\d+)?)\s*(?:\\times|\\cdot|[×x*])\s*10\^[{(]?([+-]?\d+)[})]?"
    return re.sub(power, lambda number: f"${_as_power_of_ten(number)}$", prose)


def _as_power_of_ten(number: re.Match[str]) -> str:
    return f"{number[1]} \\times 10^{{{int(number[2])}}}"
