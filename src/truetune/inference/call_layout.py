"""The very text around a tool call's name and arguments, learned from the chat template, for a grammar to write."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from truetune.data.rendering.template import Template
from truetune.errors import InputError
from truetune.inference.tool_calls import Call, printed_calls

_NAME = "probe_name"
_OTHER_NAME = "probe_other"
_ARGUMENTS = {"probe_a": 7171, "probe_b": 8282}
_TAG = re.compile(r"<[^<>]+>")


@dataclass(frozen=True)
class KeyedArguments:
    """The text around arguments that are written one by one: between tags, or as Python's keywords."""

    before_first: str  # from the name to the first key
    before_later: str  # from the end of a value to the next key
    before_value: str
    after_value: str  # its closing tag, if it has one
    without_any: str  # from the name to the end of a call that has no arguments


@dataclass(frozen=True)
class CallLayout:
    """A turn of calls is `lead`, calls with `between` between them, and `tail`. A call runs from name to `closing`."""

    lead: str
    arguments: KeyedArguments | str  # a string stands between the name and a JSON object
    closing: str
    between: str | None  # None where the template writes one call a turn
    tail: str  # up to the stop token


def learn_layout(template: Template, stop_token_ids: Set[int]) -> CallLayout:
    """Have the template print known calls, and take the text around their parts."""

    def printed(*calls: Call) -> str:
        text = printed_calls(template, calls)
        stops = [marker for marker, token in template.encoder.marker_ids.items() if token in stop_token_ids]
        return next((text.removesuffix(stop) for stop in stops if text.endswith(stop)), text)

    probe = Call(_NAME, dict(_ARGUMENTS))
    lead, _, rest = printed(probe).partition(_NAME)
    keyed = re.fullmatch(r"(.*)probe_a(.*)7171(.*)probe_b\2(?:8282)(.*)", rest, re.DOTALL)
    if keyed is None or _NAME in rest:
        raise InputError("This model's chat template writes tool calls in a form that cannot be enforced.")
    before_first, before_value, separator, ending = keyed.groups()
    brace = before_first.rfind("{")
    json_end = _json_end(rest, brace)
    if json_end:
        ending = rest[json_end:]
    both, is_parallel, _ = printed(probe, probe._replace(name=_OTHER_NAME)).partition(_OTHER_NAME)
    joint = both[len(lead + _NAME + rest) - len(ending) :]
    if is_parallel:
        closing = _common_start(template, ending, joint)
    else:
        closing = ending
    between = joint.removeprefix(closing) if is_parallel else None
    tail = ending.removeprefix(closing)
    if json_end:
        return CallLayout(lead, before_first[:brace], closing, between, tail)
    tag = _TAG.search(_common_start(template, separator, ending))
    after_value = separator[: tag.end()] if tag else ""
    without_any = printed(Call(_NAME, {})).partition(_NAME)[2].removesuffix(tail)
    marks = KeyedArguments(before_first, separator.removeprefix(after_value), before_value, after_value, without_any)
    return CallLayout(lead, marks, closing.removeprefix(after_value), between, tail)


def _json_end(text: str, start: int) -> int | None:
    """Return where the probe's arguments end, if they are a JSON object at `start`."""
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, max(start, 0))
        if value == _ARGUMENTS:
            return end
    return None


def _common_start(template: Template, one: str, other: str) -> str:
    """Return what two texts begin with, in whole tags and markers."""
    atoms = re.compile(f"{template.encoder.markers.pattern}|{_TAG.pattern}|.", re.DOTALL)
    pairs = zip(atoms.findall(one), atoms.findall(other), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
