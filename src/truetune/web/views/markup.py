"""Small pieces of HTML. Every argument is text, unless its name says `html`.

Gradio's toasts and Markdown render tags, so all that comes from data, models or errors is shown through these.
"""

import html as html_library
import re
from collections.abc import Iterable
from typing import Literal

from truetune import console
from truetune.errors import TruetuneError, first_line

Tone = Literal["good", "note", "warn", "bad"]
_TEMPLATE_SIGNS = re.compile(r"[{}$`@\\]")  # Gradio passes HTML through template engines


def text(value: object) -> str:
    return inert(html_library.escape(console.printable(str(value))))


def inert(escaped: str) -> str:
    return _TEMPLATE_SIGNS.sub(lambda sign: f"&#{ord(sign[0])};", escaped)


def message(tone: Tone, title: str, *details: str) -> str:
    lines = "".join(f"<p>{text(detail)}</p>" for detail in details if detail)
    return (
        f'<div class="message {tone}" role="{"alert" if tone == "bad" else "status"}"><b>{text(title)}</b>{lines}</div>'
    )


def cause(error: Exception) -> str:
    return str(error) if isinstance(error, TruetuneError) else f"{type(error).__name__}: {first_line(error)}"


def heading(title: str, below: str = "") -> str:
    return f'<h2 class="heading">{text(title)}</h2>{hint(below)}'


def hint(words: str) -> str:
    return words and f'<p class="hint">{text(words)}</p>'


def empty(title: str, hint: str) -> str:
    return f'<div class="empty"><b>{text(title)}</b><p>{text(hint)}</p></div>'


def card(title: str, html: str) -> str:
    return html and f'<section class="card"><h3>{text(title)}</h3>{html}</section>'


def folded(title: str, html: str) -> str:
    return html and f'<details class="card"><summary>{text(title)}</summary>{html}</details>'


def table(rows: Iterable[tuple[str, object]]) -> str:
    cells = "".join(f"<tr><th>{text(label)}</th><td>{text(value)}</td></tr>" for label, value in rows)
    return cells and f'<table class="facts">{cells}</table>'


def metric_cards(values: Iterable[tuple[str, object]]) -> str:
    cells = "".join(f"<div>{text(label)}<b>{text(value)}</b></div>" for label, value in values)
    return cells and f'<div class="metrics">{cells}</div>'
