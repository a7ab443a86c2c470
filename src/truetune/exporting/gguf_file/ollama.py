"""The Modelfile. Ollama's templates are Go, not Jinja, so one is worked out from what the trained template prints."""

import json
import re
from dataclasses import dataclass
from typing import Any

from truetune import console
from truetune.errors import first_line

_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_MARK = re.compile(r"truetune(\w)\dmark")


@dataclass(frozen=True)
class _Layout:
    """The fixed text around the messages of a conversation."""

    start: str
    around_system: tuple[str, str] | None
    before_answer: str
    before_question: str
    end: str

    def render(self, roles: str) -> str:
        marks = [_mark(role, index) for index, role in enumerate(roles)]
        text = marks.pop(0).join(self.around_system) if roles[0] == "S" and self.around_system else self.start
        for index, mark in enumerate(marks):
            text += (self.before_answer if index % 2 else self.before_question if index else "") + mark
        return text + self.end


def modelfile(gguf_name: str, tokenizer: Any, stop_ids: list[int], chat: bool, bos_is_added: bool) -> str:
    template = "{{ .Prompt }}"
    if chat:
        try:
            template = _go_template(_layout(tokenizer), tokenizer.bos_token if bos_is_added else "")
        except Exception as error:  # a template may raise anything
            console.notice(f"The Modelfile has no TEMPLATE, so Ollama will guess one: {first_line(error)}")
            template = ""
    lines = [f"FROM ./{gguf_name}", *([f'TEMPLATE """{template}"""'] if template else [])]
    stops = [stop for index in stop_ids if (stop := tokenizer.decode([index]))]
    lines += [f'PARAMETER stop """{stop}"""' if '"' in stop else f'PARAMETER stop "{stop}"' for stop in stops]
    return "\n".join(lines) + "\n"


def _layout(tokenizer: Any) -> _Layout:
    plain = _gaps(tokenizer, "UAU")
    if plain is None:
        raise ValueError("the chat template does not print each message once and in order.")
    start, before_answer, before_question, end = plain
    with_system = _gaps(tokenizer, "SU")
    around_system = (with_system[0], with_system[1]) if with_system else None
    layout = _Layout(start, around_system, before_answer, before_question, end)
    if around_system is None:
        console.notice("The chat template takes no system message, so the Modelfile's template leaves one out.")
    conversations = ["U", "UAUAU", *(["SU", "SUAUAU"] if around_system else [])]
    if any(layout.render(roles) != _render(tokenizer, roles) for roles in conversations):
        console.notice(
            "The chat template lays out a message by its place in the conversation, which the Modelfile's template "
            "follows only in part. llama.cpp uses the trained template itself."
        )
    return layout


def _gaps(tokenizer: Any, roles: str) -> list[str] | None:
    """The text before, between and after these messages."""
    try:
        parts = _MARK.split(_render(tokenizer, roles))
    except Exception:
        return None
    return parts[::2] if "".join(parts[1::2]) == roles else None


def _render(tokenizer: Any, roles: str) -> str:
    messages = [{"role": _ROLES[role], "content": _mark(role, index)} for index, role in enumerate(roles)]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def _mark(role: str, index: int) -> str:
    return f"truetune{role}{index}mark"


def _go_template(layout: _Layout, added_bos: str) -> str:
    start = _literal(layout.start.removeprefix(added_bos))
    if layout.around_system:
        before, after = _literal(layout.around_system[0].removeprefix(added_bos)), _literal(layout.around_system[1])
        start = f"{{{{- if .System }}}}{before}{{{{ .System }}}}{after}\n{{{{- else }}}}{start}{{{{ end }}}}"
    lines = [
        start,
        "{{- $later := false }}{{ range .Messages }}",
        '{{- if eq .Role "user" }}{{ if $later }}' + _literal(layout.before_question) + "{{ end }}",
        "{{- $later = true }}{{ .Content }}",
        '{{- else if eq .Role "assistant" }}' + _literal(layout.before_answer) + "{{ .Content }}",
        "{{- end }}{{ end }}" + _literal(layout.end),
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a Go string, so that braces and quotes in it mean nothing to Go or to the Modelfile."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
