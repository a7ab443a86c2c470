"""The base model and the tuned one, side by side."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import gradio as gr

from truetune.data.images.files import read_bytes
from truetune.web import form
from truetune.web.models import Models
from truetune.web.runs import Run
from truetune.web.tabs.parts import IN_ORDER, LONG, Page, html
from truetune.web.views import markup, run_views
from truetune.web.views.images import thumbnail
from truetune.web.views.wording import for_page

_TITLES = "Before training", "After training"
_LABELS = {"max_new_tokens": "Longest answer, in tokens"}


@dataclass
class Conversation:
    """Each model sees the same questions and its own answers."""

    sides: tuple[list[dict[str, Any]], ...] = field(default_factory=lambda: ([], []))
    notes: tuple[list[str], ...] = field(default_factory=lambda: ([], []))
    thumbnails: dict[int, str] = field(default_factory=dict)  # by the message's place

    def asking(self, question: str, image: bytes | None) -> "Conversation":
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}] if image else question
        turns = (
            [*side, {"role": "user", "content": content}, {"role": "assistant", "content": ""}] for side in self.sides
        )
        shown = {len(self.sides[1]): thumbnail(image)} if image else {}
        return Conversation(tuple(turns), thumbnails=self.thumbnails | shown)

    def panes(self) -> list[str]:
        return [self._pane(*side) for side in zip(_TITLES, self.sides, self.notes, strict=True)]

    def _pane(self, title: str, messages: list[dict[str, Any]], notes: list[str]) -> str:
        texts = (each if isinstance(each := turn["content"], str) else each[-1]["text"] for turn in messages)
        bubbles = "".join(
            f'<div class="bubble {turn["role"]}">{self.thumbnails.get(at, "")}{markup.text(text)}</div>'
            for at, (turn, text) in enumerate(zip(messages, texts, strict=True))
        )
        return markup.card(title, f'<div class="talk"><div>{bubbles}{"".join(map(markup.hint, notes))}</div></div>')


@dataclass
class Conversations:
    """A browser tab's, one for each run. Events change it in place, so an answer sees that it is no longer wanted."""

    by_run: dict[object, Conversation] = field(default_factory=dict)
    shown: object = None

    def panes(self) -> list[str]:
        return self.by_run.get(self.shown, Conversation()).panes()


class ChatTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page, self.models = page, Models(page.runs)
        html(markup.hint("Ask something like your data, and see what training changed."))
        run = page.run_chooser(tab, "chat-run")
        note = html(elem_id="chat-note")
        with gr.Row(equal_height=True):
            names = zip(("before", "after"), Conversation().panes(), strict=True)
            panes = [html(pane, elem_id=name, min_width=280) for name, pane in names]
        message = html(elem_id="chat-message")
        image = gr.File(label="An image for this message", height=90, visible=False, elem_id="chat-image")
        with gr.Row(equal_height=True):
            question = gr.Textbox(label="Message", placeholder="Type a message", container=False, scale=6)
            send, clear = gr.Button("Send", variant="primary", min_width=90), gr.Button("Start again", min_width=120)
        with gr.Accordion("Answer settings", open=False), gr.Row():
            system = gr.Textbox(label="System prompt", placeholder="the run's own, if it has one")
            length = gr.Slider(16, 2048, 256, step=16, label=_LABELS["max_new_tokens"])
            temperature = gr.Slider(0, 1.5, 0, step=0.05, label="Randomness (temperature)")
        state = gr.State(Conversations())

        inputs, outputs = [state, run, question, image, system, length, temperature], [question, image, message, *panes]
        answering = gr.on([send.click, question.submit], self._answer, inputs, outputs, **LONG)
        answering.then(Conversations.panes, state, panes, **IN_ORDER)  # its last piece may have crossed a click
        clear.click(_start_again, state, [message, *panes], **IN_ORDER)
        page.follow(tab, self._show, [state], [note, question, send, image, *panes])

    def _show(self, selected: str | None, talks: Conversations) -> list[Any]:
        run = self.page.runs.find(selected)
        talks.shown = run and run.result_key
        usable = [gr.update(interactive=not (run and run.is_reward_model)) for _ in range(2)]
        image = gr.update(visible=True) if run and run.takes_images else gr.update(visible=False, value=None)
        return [run_views.limits(run, "it cannot chat"), *usable, image, *talks.panes()]

    def _answer(
        self,
        talks: Conversations,
        name: str | None,
        question: str,
        file: str | None,
        system: str,
        length: int,
        temperature: float,
    ) -> Iterator[list[Any]]:
        if not question.strip():
            yield [gr.skip()] * 5
            return
        try:
            run = self.page.runs.finished(name)
            earlier = talks.by_run.get(key := run.result_key, Conversation())
            now = earlier.asking(
                question, read_bytes(str(form.uploaded(self.page.runs.folders, file))) if file else None
            )
        except Exception as error:
            yield [gr.skip(), gr.skip(), self.page.failure("There is no answer", error), *talks.panes()]
            return
        talks.by_run[key], talks.shown = now, key
        yield ["", None, self.page.working("Loading both models…"), *talks.panes()]
        try:
            with closing(self._write(run, now, system, max_new_tokens=int(length), temperature=temperature)) as pieces:
                for _ in pieces:
                    if talks.by_run.get(key) is not now:
                        break
                    yield [gr.skip(), gr.skip(), "", *talks.panes()]
        except Exception as error:
            if talks.by_run.get(key) is now:
                talks.by_run[key] = earlier
            yield [question, gr.skip(), self.page.failure("There is no answer", error, _LABELS), *talks.panes()]
        else:
            yield [gr.skip(), gr.skip(), "", *talks.panes()]

    def _write(self, run: Run, now: Conversation, system: str, **options: Any) -> Generator[None, None, None]:
        """Add to each side's last message, a piece at a time. Other work can take its turn between pieces."""
        turns, folders = self.page.runs.turns, self.page.runs.folders
        with turns.take("the loading of a chat's models"):
            chats = self.models.pair(run)
        # Both get the run's system prompt, or its effect would pass for that of training.
        opening = [{"role": "system", "content": text}] if (text := system or chats[1].system_prompt) else []
        with ExitStack() as stack:
            streams: list[Iterator[str]] = []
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

                def notify(text: str, notes: list[str] = notes) -> None:
                    notes.append(for_page(text, folders, _LABELS))

                stream = chat.stream([*opening, *side[:-1]], notify=notify, **options)
                streams.append(stack.enter_context(closing(stream)))
            together = zip_longest(*streams)
            while True:
                with turns.take("a chat's next word"):
                    pieces = next(together, None)
                if pieces is None:
                    return
                for side, piece in zip(now.sides, pieces, strict=True):
                    if piece:
                        side[-1]["content"] += piece
                yield


def _start_again(talks: Conversations) -> list[str]:
    talks.by_run.pop(talks.shown, None)
    return ["", *talks.panes()]
