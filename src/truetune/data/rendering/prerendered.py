"""Recognise a prompt or a chat that went through the chat template before it was saved."""

from truetune.data.rendering.template import Template
from truetune.data.rendering.turns import THINK


class Prerendered:
    """Recognises text that is already in one template's format."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._markers = template.encoder.markers
        before, self._after = template.frame
        bos = template.encoder.tokenizer.bos_token or ""
        # In some vocabularies BOS is the marker that opens every turn, and then it is no prefix to take off.
        if before.startswith(bos) and bos not in self._after:
            self._bos = bos
        else:
            self._bos = ""
        before = before.removeprefix(self._bos)
        last = max((marker.start() for marker in self._markers.finditer(before)), default=0)
        self._user_header = before[last:].strip()
        self._answer_header = self._after.partition(THINK)[0].strip()
        closing = self._markers.search(self._after)
        self._user_end = self._after[: closing.end()] if closing else ""

    def prompt(self, text: str) -> str | None:
        """Return `text` as inference would show it, or None if it is a plain prompt."""
        if not self._user_header or not self._answer_header or self._user_header not in text:
            return None
        body = text.removeprefix(self._bos)
        if not (body.lstrip().startswith(self._user_header) or self._markers.match(body.lstrip())):
            return None
        if self._answer_header in body:
            return self._bos + body
        if self._user_end and body.rstrip().endswith(self._user_end):  # rendered with no generation prompt
            return self._bos + body.rstrip() + self._after.removeprefix(self._user_end)
        return None

    def chat(self, text: str) -> str | None:
        """Return `text` through the one token that ends its last turn, or None if it is not a whole rendered chat."""
        if not self._user_header or not self._answer_header or self._answer_header not in text:
            return None
        template = self._template
        body = text.removeprefix(self._bos).rstrip()
        closing = template.closing.strip()
        surplus = template.ending.surplus.rstrip()
        for extra in (template.encoder.tokenizer.eos_token or "", surplus):
            shorter = body.removesuffix(extra).rstrip()
            if extra and shorter.endswith((closing, closing + surplus)):
                body = shorter
        opens = body.lstrip().startswith(self._user_header) or self._markers.match(body.lstrip())
        if self._user_header not in body or not (opens or body.endswith(closing)):
            return None
        return self._bos + body + ("" if body.endswith(closing) else template.closing)

    def words(self, answer: str) -> str:
        """Read a list, or names joined by commas or spaces."""
        template = self._template
        for closing in (template.closing + template.ending.surplus, template.closing):
            if closing.strip() and answer.rstrip().endswith(closing.strip()):
                return answer.rstrip().removesuffix(closing.strip())
        return answer
