"""The runs, live: progress, curves and what can be done with each; and their curves compared."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from truetune.web.tabs.parts import IN_ORDER, LONG, QUIET, Page, html
from truetune.web.tabs.setup import SetupTab
from truetune.web.views import markup, run_views

_SECONDS_BETWEEN_LOOKS = 2
_NO_RUNS = markup.empty("No runs yet", "Set one up and press Train. It will appear here.")
_ON_CLICK = """element.addEventListener('click', (event) => {
    const row = event.target.closest('[data-run]');
    if (row) trigger('click', {run: row.dataset.run});
});"""


class WatchTab:
    def __init__(self, page: Page, tab: gr.Tab, setup: SetupTab) -> None:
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
                    edit = gr.Button("Edit and try again", visible=False)
                    remove = gr.Button("Remove", visible=False)
                message = html(elem_id="watch-message")
                with gr.Row(elem_classes="actions"):
                    answers = [gr.Button("Yes, remove it", variant="stop", visible=False)]
                    answers += [gr.Button("Keep it", visible=False)]
                curves, details = html(elem_id="curves"), []
                for title in run_views.DETAILS:
                    with gr.Accordion(title, open=False):
                        details.append(html())
        sent = gr.State()  # what this browser tab shows already
        views = [listing, headline, curves, *details, stop, resume, chat, edit, remove]
        refresh = self._refresh, [page.selected, sent], [sent, page.selected, *views]

        gr.Timer(_SECONDS_BETWEEN_LOOKS).tick(*refresh, **IN_ORDER)
        page.selected.change(*refresh, **IN_ORDER)
        gr.on([tab.select, page.blocks.load], lambda id: self._refresh(id, None), page.selected, refresh[2], **IN_ORDER)
        listing.click(_clicked, None, page.selected, trigger_mode="always_last", **IN_ORDER)
        stop.click(self._action(self.runs.stop), page.selected, message, **QUIET).then(*refresh, **IN_ORDER)
        resume.click(self._resume, page.selected, message, **LONG).then(*refresh, **IN_ORDER)
        chat.click(lambda: gr.Tabs(selected="chat"), None, page.tabs, **QUIET)
        setup.edit_on(edit.click, page.selected, message)

        asked = gr.State()  # the run that the question on view is about
        question = [asked, message, *answers]
        remove.click(self._ask, page.selected, question, **IN_ORDER)
        answers[0].click(self._remove, asked, question, **QUIET).then(*refresh, **IN_ORDER)
        gr.on([answers[1].click, page.selected.change], lambda: _question(None, ""), None, question, **IN_ORDER)

    def _refresh(self, selected: str | None, sent: list[Any] | None) -> list[Any]:
        """Only what has changed is sent, so that the page keeps still. With no run selected, the newest is."""
        runs, folders = self.runs.all(), self.runs.folders
        run = next((run for run in runs if run.id == selected), runs[0] if runs else None)
        views: list[Any] = ["", _NO_RUNS, "", *[""] * len(run_views.DETAILS), *[False] * 5]
        if run is not None:
            views = [run_views.run_list(runs, run.id), run_views.headline(run, folders)]
            views += [run_views.curves(run, folders), *run_views.details(run, folders)]
            views += [run.is_busy and run.status != "stopping", run.can_resume]
            views += [run.status == "finished" and not run.is_reward_model, not run.is_busy, not run.is_busy]
        updates = [gr.update(visible=view) if isinstance(view, bool) else view for view in views]
        changes = [gr.skip() if sent and sent[at] == views[at] else update for at, update in enumerate(updates)]
        return [views, run.id if run and run.id != selected else gr.skip(), *changes]

    def _resume(self, id: str | None) -> Iterator[str]:
        yield self.page.working("Checking its data…")
        yield self._action(self.runs.resume)(id)

    def _ask(self, id: str | None) -> list[Any]:
        try:
            run = self.runs.get(id)
            deleted = self.runs.folder_to_delete(run)
        except Exception as error:
            return _question(None, self.page.failure("It cannot be removed", error))
        outcome = f"This deletes {run.id} and all that is in it, for good. Exports elsewhere are kept."
        outcome = outcome if deleted else "It leaves the list. None of your files is deleted."
        return _question(run.id, markup.message("warn", f"Remove {run.name}?", outcome))

    def _remove(self, id: str | None) -> list[Any]:
        return _question(None, self._action(self.runs.remove)(id))

    def _action(self, act: Callable[[str | None], object]) -> Callable[[str | None], str]:
        def handle(id: str | None) -> str:
            try:
                act(id)
            except Exception as error:
                return self.page.failure("That did not work", error)
            return ""

        return handle


def _question(id: str | None, message: str) -> list[Any]:
    return [id, message, *(gr.update(visible=id is not None) for _ in range(2))]


def _clicked(event: gr.EventData) -> str:
    return str(event.run)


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
