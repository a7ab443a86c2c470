"""A grader's templates: `{{ item.answer }}` and `{{ sample.output_json.name }}` are looked up, and never evaluated."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from truetune.data.schemas.rows import ClassIndex
from truetune.errors import InputError

SAMPLE_FIELDS = ("output_text", "output_json", "output_tools", "choices")
Namespaces = Mapping[str, Mapping[str, object]]  # `item` and `sample`
Quote = Callable[[str], str]

_BRACES = re.compile(r"\{\{([^{}]*)\}\}")
_NAMESPACE = re.compile(r"\s*([A-Za-z_]\w*)(.*?)\s*", re.DOTALL)
_STEP = re.compile(r"""\.([\w-]+(?: [\w-]+)*)|\[(-?\d{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]""")


class MissingValue(Exception):
    """A row or an answer has nothing at a variable's path."""


@dataclass(frozen=True)
class Variable:
    """One `{{ }}` of a template."""

    written: str
    namespace: str
    path: tuple[str | int, ...]

    def value(self, namespaces: Namespaces) -> object:
        found: object = namespaces[self.namespace]
        for step in self.path:
            found = _inside(found, step)
        if found is None:
            raise MissingValue(self.written)
        return found


class Template:
    """A text with variables. What is put in their places is never searched for more.

    Examples:
        >>> Template("Is it {{ item.cities[0] }}?").fill({"item": {"cities": ["Oslo"]}})
        'Is it Oslo?'
    """

    def __init__(self, text: str) -> None:
        self._pieces: list[str | Variable] = []
        for place, piece in enumerate(_BRACES.split(text)):
            self._pieces.append(_variable(piece) if place % 2 else piece)
        self.variables = [piece for piece in self._pieces if isinstance(piece, Variable)]

    def fill(self, namespaces: Namespaces, of_item: Quote = str, of_sample: Quote = str) -> str:
        """Return the text, with each value passed through its namespace's function. Raises `MissingValue`."""
        quotes = {"item": of_item, "sample": of_sample}
        texts = []
        for piece in self._pieces:
            if isinstance(piece, Variable):
                texts.append(quotes[piece.namespace](_as_text(piece.value(namespaces))))
            else:
                texts.append(piece)
        return "".join(texts)


def _variable(inside: str) -> Variable | str:
    """Braces that begin with no name, as around JSON, are text."""
    named = _NAMESPACE.fullmatch(inside)
    if named is None:
        return "{{" + inside + "}}"
    written = "{{ " + inside.strip()[:100] + " }}"
    namespace, rest = named.groups()
    if namespace not in ("item", "sample"):
        raise InputError(f"{written} begins with neither `item` nor `sample`")
    steps = list(_STEP.finditer(rest))
    if "".join(step[0] for step in steps) != rest:
        raise InputError(f"{written} is no path such as item.answers[0].text")
    path = tuple(int(step[2]) if step[2] else step[step.lastindex or 0] for step in steps)
    if namespace == "sample" and path and path[0] not in SAMPLE_FIELDS:
        raise InputError(f"{written} names nothing that a sample has here: {', '.join(SAMPLE_FIELDS)}")
    return Variable(written, namespace, path)


def _inside(value: object, step: str | int) -> object:
    if isinstance(value, Mapping):
        return value.get(str(step))
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", str(step)) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return None


def _as_text(value: object) -> str:
    if isinstance(value, ClassIndex):
        return value.text
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
