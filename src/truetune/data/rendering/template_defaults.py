"""A run's system prompt and template variables, as the defaults of the chat template that it saves.

Other programs know nothing of a run's settings, so the saved template opens with a few lines of Jinja that set them.
truetune takes those lines off as it opens a model, so a further run never adds them twice, and can choose others.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from truetune.errors import InputError, first_line
from truetune.notices import notice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_START = "{#- The defaults that this model was trained with. -#}\n"
_END = "{#- End of the defaults. "
_HEADER = re.compile(rf"{re.escape(_START)}(?P<lines>(?:.*\n)*?){re.escape(_END)}-?#\}}\n?")
_SYSTEM_VARIABLE = "default_system_prompt"
_PASSED_AS_NONE = ("tools", "documents")  # transformers defines these even where the caller gives none
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_PROBE = "ProbeAsk7"


@dataclass(frozen=True)
class TemplateDefaults:
    """The system prompt and variables that a template uses where it is given none."""

    system_prompt: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)

    def over(self, other: "TemplateDefaults") -> "TemplateDefaults":
        """Return these defaults, with the other's where these have none."""
        return TemplateDefaults(self.system_prompt or other.system_prompt, {**other.variables, **self.variables})


def take_defaults(tokenizer: "PreTrainedTokenizerBase") -> TemplateDefaults:
    """Take the defaults off the tokenizer's templates, and return them."""
    found = TemplateDefaults()
    bare = {}
    for name, template in _templates(tokenizer).items():
        defaults, bare[name] = split_defaults(template)
        found = defaults.over(found)
    _set_templates(tokenizer, bare)
    return found


def split_defaults(template: str) -> tuple[TemplateDefaults, str]:
    """Return the defaults that a template opens with, and the template without them."""
    header = _HEADER.match(template)
    if not header:
        return TemplateDefaults(), template
    values = _values_set_by(header["lines"])
    system_prompt = values.pop(_SYSTEM_VARIABLE, None)
    return TemplateDefaults(system_prompt, values), template[header.end() :]


def put_defaults(tokenizer: "PreTrainedTokenizerBase", defaults: TemplateDefaults) -> None:
    """Make these the defaults of the tokenizer's templates. A caller's own system message and variables still win."""
    defaults = defaults.over(take_defaults(tokenizer))
    variables = defaults.variables
    system_prompt = defaults.system_prompt
    lines = [_default_line(name, value) for name, value in variables.items() if name.isidentifier()]
    if system_prompt and tokenizer.chat_template:
        _say_if_special(tokenizer, system_prompt)
        lines += _system_lines(system_prompt, as_parts=_needs_parts(tokenizer, variables))
    if lines:
        templates = _templates(tokenizer)
        _set_templates(tokenizer, {name: _with_header(template, lines) for name, template in templates.items()})


def _templates(tokenizer: "PreTrainedTokenizerBase") -> dict[str, str]:
    """Some tokenizers have several, such as one for chats with tools."""
    if isinstance(tokenizer.chat_template, dict):
        return tokenizer.chat_template
    if not tokenizer.chat_template:
        return {}
    return {"default": tokenizer.chat_template}


def _set_templates(tokenizer: "PreTrainedTokenizerBase", templates: dict[str, str]) -> None:
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template = templates
    elif templates:
        tokenizer.chat_template = templates["default"]


def _values_set_by(lines: str) -> dict[str, Any]:
    try:
        module = ImmutableSandboxedEnvironment().from_string(lines).make_module({"messages": []})
    except TemplateError as error:
        raise InputError(f"The defaults that open the chat template are not valid Jinja: {first_line(error)}") from None
    return {name: value for name, value in vars(module).items() if name != "messages" and not name.startswith("_")}


def _with_header(template: str, lines: list[str]) -> str:
    # `-#}` removes the line break in any engine, but would also remove white space that the template opens with.
    closing = "#}\n" if template[:1].isspace() else "-#}\n"
    return _START + "".join(f"{line}\n" for line in lines) + _END + closing + template


def _default_line(name: str, value: object) -> str:
    unset = f"{name} is not defined"
    if name in _PASSED_AS_NONE:
        unset += f" or {name} is none"
    return f"{{%- if {unset} %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"


def _system_lines(system_prompt: str, as_parts: bool) -> list[str]:
    if as_parts:
        content = f"[{{'type': 'text', 'text': {_SYSTEM_VARIABLE}}}]"
    else:
        content = _SYSTEM_VARIABLE
    return [
        _default_line(_SYSTEM_VARIABLE, system_prompt),
        f"{{%- if {_SYSTEM_VARIABLE} and (not messages or messages[0]['role'] not in ['system', 'developer']) %}}",
        f"    {{%- set messages = [{{'role': 'system', 'content': {content}}}] + (messages | list) %}}",
        "{%- endif %}",
    ]


def _literal(value: object) -> str:
    """Spell a value with the few escapes that every engine's Jinja knows, llama.cpp's included."""
    if value is None or isinstance(value, bool | int | float):
        return repr(value).lower()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(entry)}" for key, entry in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return f"'{str(value).translate(_ESCAPES)}'"


def _needs_parts(tokenizer: "PreTrainedTokenizerBase", variables: Mapping[str, object]) -> bool:
    """Tell whether the template prints a message only if its content is a list of parts, as some for images do."""
    question = [{"role": "user", "content": _PROBE}]
    try:
        return _PROBE not in tokenizer.apply_chat_template(question, **{**variables, "tokenize": False})
    except Exception:  # a template is a program, and can fail in any way
        return True


def _say_if_special(tokenizer: "PreTrainedTokenizerBase", system_prompt: str) -> None:
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in system_prompt:
            notice(
                "system_prompt_token",
                f"The system prompt spells {token.content}. Other programs read that as a token, not as text.",
                settings=["system_prompt"],
            )
            return
