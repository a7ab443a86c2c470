"""Compile a chat template in transformers' own sandbox, with less overhead for each call."""

from collections.abc import Callable, Mapping
from typing import Any

from jinja2.runtime import LoopContext
from transformers.utils.chat_template_utils import _compile_jinja_template

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "length"))


def compile_template(source: str, variables: Mapping[str, Any]) -> Callable[..., str]:
    """A function from a chat's own variables to its text."""
    environment = _compile_jinja_template(source).environment.overlay()
    checked = environment.getattr

    def attribute(value: Any, name: str) -> Any:
        """The sandbox always allows `message.role` and `loop.first`, but is slow to decide so."""
        if type(value) is dict and name not in _DICT_ATTRIBUTES:
            return value[name] if name in value else environment.undefined(obj=value, name=name)
        if type(value) is LoopContext and name in _LOOP_ATTRIBUTES:
            return getattr(value, name)
        return checked(value, name)

    environment.getattr = attribute
    template = environment.from_string(source)
    template.globals = dict(template.globals)
    constants = {**template.globals, **variables}
    return lambda **chat: "".join(template.root_render_func(template.new_context(constants | chat, shared=True)))
