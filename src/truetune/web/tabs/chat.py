"""The Chat tab: the starting model and the tuned one, side by side."""

import gradio as gr

from truetune.data.images.files import read_bytes
from truetune.errors import InputError
from truetune.web import uploads
from truetune.web.conversation import Conversation, Question, Side
from truetune.web.models import Models
from truetune.web.tabs.parts import Page, Updates, html
from truetune.web.views import markup, run_views
from truetune.web.views.wording import Controls, for_page
from truetune.web.visits import Visit

_CONTROLS = Controls(
    {
        "system_prompt": "System prompt",
        "max_new_tokens": "Longest answer, in tokens",
        "temperature": "Randomness (temperature)",
    }
)
_SECONDS_BETWEEN_PIECES = 0.3


class ChatTab:
    """Builds the tab's controls, and answers their events."""

    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page = page
        self.models = Models(page.runs)
        html(markup.hint("Ask something like your data, and see what training changed."))
        chooser = page.run_chooser(tab, "chat-run")
        self.note = html(elem_id="chat-note")
        with gr.Row(equal_height=True):
            self.before = html(elem_id="before", min_width=280)
            self.after = html(elem_id="after", min_width=280)
        self.message = html(elem_id="chat-message")
        with gr.Column(visible=False) as self.image_box:
            self.image = gr.File(label="An image for this message", height=90, elem_id="chat-image")
        with gr.Row(equal_height=True):
            self.question = gr.Textbox(label="Message", placeholder="Type a message", container=False, scale=6)
            self.send = gr.Button("Send", variant="primary", min_width=90)
            self.stop = gr.Button("Stop", variant="stop", min_width=90, visible=False)
            start_again = gr.Button("Start again", min_width=120)
        with gr.Accordion("Answer settings", open=False), gr.Row():
            labels = _CONTROLS.labels
            system = gr.Textbox(label=labels["system_prompt"], placeholder="the run's own, if it has one")
            length = gr.Slider(16, 2048, 256, step=16, label=labels["max_new_tokens"])
            temperature = gr.Slider(0, 1.5, 0, step=0.05, label=labels["temperature"])
        self.timer = gr.Timer(_SECONDS_BETWEEN_PIECES, active=False)

        shown = [self.note, self.before, self.after, self.message, self.image_box, self.send, self.stop, self.timer]
        view = page.view(tab, shown, self._draw)
        view.draw_on(self.timer.tick)
        view.on([chooser.input], page.choose_run, [chooser])
        inputs = [chooser, self.question, self.image, system, length, temperature]
        view.on([self.send.click, self.question.submit], self._ask, inputs, [self.question, self.image])
        view.on([self.stop.click], lambda visit: self._conversation(visit).stop())
        view.on([start_again.click], self._start_again)

    def _conversation(self, visit: Visit) -> Conversation:
        """Return the conversation with the chosen run. Each run has its own."""
        run = self.page.chosen_run(visit)
        if run is None or run.status != "finished":
            return Conversation()
        return visit.conversations.setdefault(run.result_key, Conversation())

    def _draw(self, visit: Visit) -> Updates:
        run = self.page.chosen_run(visit)
        conversation = self._conversation(visit)
        is_answering = conversation.is_answering  # read first, so that the last piece is drawn before the timer stops
        can_chat = run is not None and run.status == "finished" and not run.is_reward_model
        return {
            self.note: run_views.limits(run, visit.run_name, "it cannot chat"),
            self.before: self._pane("Before training", conversation.before),
            self.after: self._pane("After training", conversation.after),
            self.message: self._status(conversation),
            self.image_box: gr.update(visible=run is not None and run.takes_images),
            self.send: gr.update(visible=not is_answering, interactive=can_chat),
            self.stop: gr.update(visible=is_answering),
            self.timer: gr.update(active=is_answering),
        }

    def _pane(self, title: str, side: Side) -> str:
        bubbles = "".join(
            f'<div class="bubble user">{exchange.question.thumbnail}{markup.text(exchange.question.text)}</div>'
            f'<div class="bubble assistant">{markup.text(exchange.answer)}</div>'
            for exchange in side.exchanges
        )
        notes = "".join(markup.hint(line) for line in for_page(side.notices, self.page.folders, _CONTROLS))
        return markup.card(title, f'<div class="talk"><div>{bubbles}{notes}</div></div>')

    def _status(self, conversation: Conversation) -> str:
        if conversation.is_loading:
            return markup.message("note", "Loading both models…", "A check or an export that has begun goes first.")
        if conversation.failure is None:
            return ""
        failure = self.page.message("bad", "There is no answer", [conversation.failure], _CONTROLS)
        if conversation.unanswered:
            failure += markup.card("Your message", markup.tokens(conversation.unanswered))
        return failure

    def _ask(
        self, visit: Visit, name: str | None, text: str, file: str | None, system: str, length: int, temperature: float
    ) -> Updates | None:
        """Start both answers. If they cannot start, the message stays in its box."""
        self.page.choose_run(visit, name)
        run = self.page.chosen_run(visit)
        conversation = self._conversation(visit)
        if run is None or run.status != "finished" or conversation.is_answering or not (text or "").strip():
            return None  # the note, or the Stop button, shows why
        question = Question(text, system_prompt=system or None, max_new_tokens=int(length), temperature=temperature)
        if file and run.takes_images:
            try:
                question.image = read_bytes(str(uploads.uploaded(self.page.folders, file)))
                question.thumbnail = markup.thumbnail(question.image)
            except (InputError, OSError) as error:
                conversation.fail(error)
                return None
        conversation.ask(question, run, self.models)
        return {self.question: "", self.image: None}

    def _start_again(self, visit: Visit) -> None:
        self._conversation(visit).stop()
        run = self.page.chosen_run(visit)
        if run is not None:
            visit.conversations.pop(run.result_key, None)
