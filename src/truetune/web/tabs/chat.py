"""The base model and the tuned one, side by side."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import gradio as gr

from truetune.web.models import Models
from truetune.web.tabs.parts import ONE_AT_A_TIME, QUIET, Page, html, run_chooser
from truetune.web.views import markup

_TITLES = "Before training", "After training"
_LOADING = markup.message("note", "Loading both models…")


@dataclass
class Conversation:
    """Each model sees the same questions and its own answers."""

    run: str | None = None
    sides: tuple[list[dict[str, str]], ...] = field(default_factory=lambda: ([], []))
    notes: tuple[list[str], ...] = field(default_factory=lambda: ([], []))

    def panes(self) -> list[str]:
        return [_pane(*side) for side in zip(_TITLES, self.sides, self.notes, strict=True)]


class ChatTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page, self.models = page, Models(page.runs)
        html(markup.hint("Ask something like your data, and see what training changed."))
        run = run_chooser("chat-run")
        with gr.Row(equal_height=True):
            names = zip(("before", "after"), Conversation().panes(), strict=True)
            panes = [html(pane, elem_id=name, min_width=280) for name, pane in names]
        message = html(elem_id="chat-message")
        with gr.Row(equal_height=True):
            question = gr.Textbox(label="Message", placeholder="Type a message", container=False, scale=6)
            send, clear = gr.Button("Send", variant="primary", min_width=90), gr.Button("Start again", min_width=120)
        with gr.Accordion("Answer settings", open=False), gr.Row():
            system = gr.Textbox(label="System prompt", placeholder="none, or for the trained model its run's own")
            length = gr.Slider(16, 2048, 256, step=16, label="Longest answer, in tokens")
            temperature = gr.Slider(0, 1.5, 0, step=0.05, label="Randomness (temperature)")
        state = gr.State(Conversation())

        inputs, outputs = [state, run, question, system, length, temperature], [state, question, message, *panes]
        answering = gr.on([send.click, question.submit], self._answer, inputs, outputs, **ONE_AT_A_TIME)
        gr.on([clear.click, run.input], _cleared, None, [state, message, *panes], cancels=[answering], **QUIET)
        gr.on([tab.select, page.selected.change], page.finished_runs, page.selected, run, **QUIET)

    def _answer(
        self, earlier: Conversation, name: str | None, question: str, system: str, length: int, temperature: float
    ) -> Iterator[list[Any]]:
        if not question.strip():
            yield [gr.skip()] * 5
            return
        earlier = earlier if earlier.run == name else Conversation(name)
        turn = {"role": "user", "content": question}
        now = Conversation(name, tuple([*side, turn, {"role": "assistant", "content": ""}] for side in earlier.sides))
        yield [earlier, "", _LOADING, *now.panes()]
        try:
            opening = [{"role": "system", "content": system}] if system else []
            for _ in self._write(now, opening, max_new_tokens=int(length), temperature=temperature):
                yield [gr.skip(), gr.skip(), "", *now.panes()]
        except Exception as error:
            yield [earlier, question, self.page.failure("There is no answer", error), *earlier.panes()]
        else:
            yield [now, gr.skip(), "", *now.panes()]

    def _write(self, now: Conversation, opening: list[dict[str, str]], **options: Any) -> Iterator[None]:
        """Add to each side's last message, a piece at a time."""
        with ExitStack() as stack:
            streams: list[Iterator[str]] = []
            chats = self.models.pair(self.page.runs.finished(now.run))
            for chat, side, notes in zip(chats, now.sides, now.notes, strict=True):
                if chat is None:
                    notes.append(
                        "There is no earlier model to show: this run began from scratch, or from a pinned revision."
                    )
                    side.clear()
                    streams.append(iter(()))
                    continue
                if not chat.has_template:
                    notes.append("This model does not chat. It continues your text.")
                stream = chat.stream([*opening, *side[:-1]], notify=notes.append, **options)
                streams.append(stack.enter_context(closing(stream)))
            for pieces in zip_longest(*streams):
                for side, piece in zip(now.sides, pieces, strict=True):
                    if piece:
                        side[-1]["content"] += piece
                yield


def _cleared() -> list[Any]:
    return [Conversation(), "", *Conversation().panes()]


def _pane(title: str, messages: list[dict[str, str]], notes: list[str]) -> str:
    bubbles = "".join(f'<div class="bubble {turn["role"]}">{markup.text(turn["content"])}</div>' for turn in messages)
    hints = "".join(map(markup.hint, notes))
    return markup.card(title, f'<div class="talk"><div>{bubbles}{hints}</div></div>')
