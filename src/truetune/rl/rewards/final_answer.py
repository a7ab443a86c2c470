"""Find the answer in a completion or a reference: past its reasoning, and at its last final-answer mark."""

import re

from truetune.data.rendering.turns import END_THINK, THINK
from truetune.rl.rewards.math_text import MathText, as_latex, as_prose, leading_latex, with_plain_numbers

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_GSM8K_MARK = re.compile(r"(?<!#)####(?!#)\s*(.*)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,$]|\\[()\[\]]|\\q?quad|(?:\\text\{\s*)?(?:and|or)(?:\s*\})?)*")
# "The answer is", and then displayed math or the rest of a line.
_PHRASE = re.compile(r"\banswer(?:\**\s+is\b\**:?|\**:)[\s*]*(\\\[[\s\S]{1,999}?\\\]|\$\$[^$]+\$\$|.*)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\.\**\s|[;!]\s+[A-Za-z]{2}")
_NUMBER_WITH_REMARK = re.compile(r"(\$?-?[\d,.]+)\**\s+\(.*\)\W*")
_NUMBERED_ITEM = re.compile(r"\**\d+[.):]\**\s+\**[^\W\d]")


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
    text = with_plain_numbers(_in_answer_tags(text))
    mark = _last_gsm8k_mark(text)
    if mark and not _BOX.search(text, mark.start()):
        return _marked(_first_sentence(mark[1]))
    boxed = _last_boxes(text)
    if boxed is not None:
        return _marked(boxed)
    stated = _stated_answer(text)
    if stated is not None:
        return _marked(stated)
    return as_latex(text) or as_prose(_PHRASE.sub(r" \1", text))  # or math-verify would take the next number


def _in_answer_tags(text: str) -> str:
    blocks = _TAGGED.findall(text)
    return blocks[-1].strip() if blocks else text


def _last_gsm8k_mark(text: str) -> re.Match[str] | None:
    """Markdown's headings look the same. Those have more text after them, and start with a word or its number."""
    for mark in reversed(list(_GSM8K_MARK.finditer(text))):
        ends_the_text = not text[mark.end() :].strip()
        starts_with_math = re.match(r"\W*\d|\**[$\\(]", mark[1]) and not _NUMBERED_ITEM.match(mark[1])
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
    if not contents:
        return None
    return ", ".join(dict.fromkeys(contents))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _stated_answer(text: str) -> str | None:
    """Return the sentence after the last "The answer is", unless that only opens a working."""
    phrases = list(_PHRASE.finditer(text))
    if not phrases:
        return None
    line = phrases[-1][1]
    rest = text[phrases[-1].end() :].strip()
    sentence = _first_sentence(line)
    if _NUMBERED_ITEM.match(line) and re.search(r"^\**2[.):]", rest, re.MULTILINE):
        return None
    if re.search(r"[\d$\\]", sentence) or (as_latex(sentence) and not re.search(r"\d", line + rest)):
        return sentence
    return None


def _first_sentence(line: str) -> str:
    sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
    remarked = _NUMBER_WITH_REMARK.fullmatch(sentence)
    return remarked[1] if remarked else sentence


def _marked(text: str) -> MathText:
    """In prose, the word `answer` makes math-verify take the first expression, and not the last."""
    return as_latex(" ".join(text.split())) or leading_latex(text) or as_prose(f"answer: {text}")
