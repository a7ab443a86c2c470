"""The runs, live: progress, curves, Stop and Resume; and their curves compared."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from truetune.web.tabs.parts import QUIET, Page, html
from truetune.web.views import markup, run_views

_SECONDS_BETWEEN_LOOKS = 2
_NO_RUNS = markup.empty("No runs yet", "Set one up and press Train. It will appear here.")
_ON_CLICK = """element.addEventListener('click', (event) => {
    const row = event.target.closest('[data-run]');
    if (row) trigger('click', {run: row.dataset.run});
});"""


class WatchTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page, self.runs = page, page.runs
        with gr.Row():
            with gr.Column(scale=1, min_width=240):
                listing = html(elem_id="runs", js_on_load=_ON_CLICK)
            with gr.Column(scale=3, min_width=340):
                headline = html(elem_id="headline")
                with gr.Row(elem_classes="actions"):
                    stop = gr.Button("Stop and save", variant="stop", visible=False)
                    resume = gr.Button("Resume", variant="primary", visible=False)
                    chat = gr.Button("Chat with it", variant="primary", visible=False)
                    forget = gr.Button("Remove from the list", visible=False)
                message, curves, details = html(), html(elem_id="curves"), []
                for title in run_views.DETAILS:
                    with gr.Accordion(title, open=False):
                        details.append(html())
        sent = gr.State()  # what this browser tab shows already
        showing = gr.State()  # the run that it shows, which is the newest until one is chosen
        views = [listing, headline, curves, *details, stop, resume, chat, forget]
        refresh = self._refresh, [page.selected, sent], [sent, showing, *views]
        live: dict[str, Any] = QUIET | {"concurrency_id": "watch"}

        gr.on([gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, page.selected.change], *refresh, **live)
        gr.on([tab.select, page.blocks.load], lambda id: self._refresh(id, None), page.selected, refresh[2], **live)
        listing.click(_clicked, None, [page.selected, message], **QUIET)
        for button, act in ((stop, self.runs.stop), (resume, self.runs.resume), (forget, self.runs.forget)):
            button.click(self._action(act), showing, message, **QUIET).then(*refresh, **live)
        chat.click(lambda id: (id, gr.Tabs(selected="chat")), showing, [page.selected, page.tabs], **QUIET)

    def _refresh(self, selected: str | None, sent: list[Any] | None) -> list[Any]:
        """Only what has changed is sent, so that the page keeps still."""
        runs, folders = self.runs.all(), self.runs.folders
        run = next((run for run in runs if run.id == selected), runs[0] if runs else None)
        views: list[Any] = ["", _NO_RUNS, "", *[""] * len(run_views.DETAILS), *[False] * 4]
        if run is not None:
            views = [run_views.run_list(runs, run.id), run_views.headline(run, folders)]
            views += [run_views.curves(run, folders), *run_views.details(run, folders)]
            views += [run.is_busy and run.status != "stopping", run.can_resume, run.status == "finished"]
            views += [run.can_forget]
        updates = [gr.update(visible=view) if isinstance(view, bool) else view for view in views]
        changes = [gr.skip() if sent and sent[at] == views[at] else update for at, update in enumerate(updates)]
        return [views, run and run.id, *changes]

    def _action(self, act: Callable[[str | None], object]) -> Callable[[str | None], str]:
        def handle(id: str | None) -> str:
            try:
                act(id)
            except Exception as error:
                return self.page.failure("That did not work", error)
            return ""

        return handle


def _clicked(event: gr.EventData) -> tuple[str, str]:
    return str(event.run), ""


class CompareTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.runs = page.runs
        most = run_views.MOST_COMPARED
        chosen = gr.Dropdown(
            [], multiselect=True, max_choices=most, allow_custom_value=True, label="Runs", info=f"Up to {most}."
        )
        charts = html(elem_id="comparison")
        tab.select(self._choices, chosen, chosen, **QUIET).then(self._charts, chosen, charts, **QUIET)
        chosen.change(self._charts, chosen, charts, **QUIET)

    def _choices(self, chosen: list[str] | None) -> Any:
        names = [run.name for run in self.runs.all() if run.metrics()]
        kept = [name for name in chosen or () if name in names]
        return gr.update(choices=names, value=kept if len(kept) > 1 else names[: run_views.MOST_COMPARED])

    def _charts(self, chosen: list[str] | None) -> str:
        return run_views.comparison([run for run in self.runs.all() if run.name in (chosen or ())])
