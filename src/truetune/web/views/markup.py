"""Small pieces of HTML. Every argument is text, unless its name says `html`.

Gradio's toasts and Markdown render tags, so all that comes from data, models or errors is shown through these.
A piece that would have no content is "".
"""

import base64
import io
import re
from collections.abc import Iterable
from html import escape
from typing import Literal

from truetune import console
from truetune.data.images.files import decode
from truetune.data.schemas.rows import BadRow
from truetune.errors import InputError

Tone = Literal["good", "note", "warn", "bad"]
_TEMPLATE_SIGNS = re.compile(r"[{}$`@\\]")  # Gradio passes HTML through template engines
_THUMBNAIL_SIZE = (192, 192)


def text(value: object) -> str:
    """Return any value as HTML that shows it, and does nothing else."""
    return inert(escape(console.printable(str(value))))


def inert(html: str) -> str:
    """Hide from Gradio's template engines the signs that they would act on."""
    return _TEMPLATE_SIGNS.sub(lambda sign: f"&#{ord(sign[0])};", html)


def message(tone: Tone, title: str, *details: str) -> str:
    """Return a coloured box, with a paragraph for each detail."""
    role = "alert" if tone == "bad" else "status"
    lines = "".join(f"<p>{text(detail)}</p>" for detail in details if detail)
    return f'<div class="message {tone}" role="{role}"><b>{text(title)}</b>{lines}</div>'


def heading(title: str, below: str = "") -> str:
    """Return a title, with a hint below it."""
    return f'<h2 class="heading">{text(title)}</h2>{hint(below)}'


def hint(words: str) -> str:
    """Return a line of small print, or nothing for no words."""
    if not words:
        return ""
    return f'<p class="hint">{text(words)}</p>'


def empty(title: str, advice: str) -> str:
    """Stand in for something that is not there yet."""
    return f'<div class="empty"><b>{text(title)}</b><p>{text(advice)}</p></div>'


def tokens(plain: str, highlighted: str = "") -> str:
    """Show a model's text or a log, with its spaces and lines as they are."""
    html = text(plain)
    if highlighted:
        html += f"<mark>{text(highlighted)}</mark>"
    if not html:
        return ""
    return f'<div class="tokens">{html}</div>'


def card(title: str, html: str) -> str:
    """Return a titled box, or nothing if it would be empty."""
    if not html:
        return ""
    return f'<section class="card"><h3>{text(title)}</h3>{html}</section>'


def folded(title: str, html: str) -> str:
    """Return a box that opens on a click, or nothing if it would be empty."""
    if not html:
        return ""
    return f'<details class="card"><summary>{text(title)}</summary>{html}</details>'


def table(rows: Iterable[tuple[str, object]]) -> str:
    """Return a table of labels and values, or nothing for no rows."""
    cells = "".join(f"<tr><th>{text(label)}</th><td>{text(value)}</td></tr>" for label, value in rows)
    if not cells:
        return ""
    return f'<table class="facts">{cells}</table>'


def metric_cards(values: Iterable[tuple[str, object]]) -> str:
    """Return a row of labelled figures, or nothing for no values."""
    cells = "".join(f"<div>{text(label)}<b>{text(value)}</b></div>" for label, value in values)
    if not cells:
        return ""
    return f'<div class="metrics">{cells}</div>'


def thumbnail(contents: bytes) -> str:
    """Decode an image and write it anew into the page, which serves no files."""
    from PIL import Image

    try:
        decoded = decode(contents, "The image").convert("RGBA")
    except BadRow as error:
        raise InputError(f"{error}.") from None
    decoded.thumbnail(_THUMBNAIL_SIZE)
    image = Image.alpha_composite(Image.new("RGBA", decoded.size, "white"), decoded).convert("RGB")
    file = io.BytesIO()
    image.save(file, "JPEG")
    encoded = base64.b64encode(file.getvalue()).decode()
    return f'<img class="thumbnail" alt="image" src="data:image/jpeg;base64,{encoded}">'
