"""The Watch tab: the runs, live, and what can be done with each."""

from collections.abc import Callable

import gradio as gr

from truetune.web.run import Run
from truetune.web.tabs.parts import IN_ORDER, LONG, QUIET, Page, Updates, html
from truetune.web.tabs.setup import SetupTab
from truetune.web.views import curves, markup, run_views
from truetune.web.visits import Visit

_NO_RUNS = markup.empty("No runs yet", "Set one up and press Train. It will appear here.")


class WatchTab:
    """Builds the tab's controls, and answers their events."""

    def __init__(self, page: Page, tab: gr.Tab, setup: SetupTab) -> None:
        self.page = page
        self.runs = page.runs
        with gr.Row():
            with gr.Column(scale=1, min_width=240):
                self.listing = html(elem_id="runs", js_on_load="truetune.runList(element, trigger, watch);")
            with gr.Column(scale=3, min_width=340):
                self._lay_out_run()
        self.texts = [self.listing, self.headline, self.message, self.curves, *self.details]
        self.buttons = [self.stop, self.resume, self.chat, self.edit, self.remove, self.confirm, self.keep]
        self.view = page.view(tab, [*self.texts, *self.buttons], self._draw)

        self.listing.click(self._clicked, page.visit, self.view.components, trigger_mode="multiple", **IN_ORDER)
        self.view.on([self.stop.click], lambda visit: self._act(visit, visit.run_name, self.runs.stop))
        self.view.on([self.remove.click], self._ask)
        self.view.on([self.keep.click], _keep)
        self.view.on([self.confirm.click], self._remove)
        self.chat.click(lambda: gr.Tabs(selected="chat"), None, page.tabs, **QUIET)
        self.view.on([self.edit.click], lambda visit, *form: self._edit(visit, setup, form), setup.inputs, setup.edited)
        resumed = self.resume.click(self._resume, page.visit, None, trigger_mode="multiple", **LONG)
        self.view.draw_on(self.resume.click)
        self.view.draw_on(resumed.then)

    def _lay_out_run(self) -> None:
        self.headline = html(elem_id="headline")
        with gr.Row(elem_classes="actions"):
            self.stop = gr.Button("Stop and save", variant="stop", visible=False)
            self.resume = gr.Button("Resume", variant="primary", visible=False)
            self.chat = gr.Button("Chat with it", variant="primary", visible=False)
            self.edit = gr.Button("Edit and try again", visible=False)
            self.remove = gr.Button("Remove", visible=False)
        self.message = html(elem_id="watch-message")
        with gr.Row(elem_classes="actions"):
            self.confirm = gr.Button("Yes, remove it", variant="stop", visible=False)
            self.keep = gr.Button("Keep it", visible=False)
        self.curves = html(elem_id="curves")
        self.details = []
        for title in run_views.DETAILS:
            with gr.Accordion(title, open=False):
                self.details.append(html())

    def _draw(self, visit: Visit) -> Updates:
        run = self.page.chosen_run(visit)
        if run is None:  # it was removed, or its name was mistyped in another tab
            visit.run_name = None
            run = self.page.chosen_run(visit)
        drawn: Updates = dict.fromkeys(self.texts, "")
        visible = dict.fromkeys(self.buttons, False)
        if run is None:
            drawn[self.headline] = _NO_RUNS
        else:
            drawn |= self._texts(visit, run)
            visible |= self._visible_buttons(visit, run)
        return drawn | {button: gr.update(visible=shown) for button, shown in visible.items()}

    def _texts(self, visit: Visit, run: Run) -> Updates:
        folders = self.page.folders
        texts: Updates = {
            self.listing: run_views.run_list(self.runs.all(), run.name),
            self.headline: run_views.headline(run, folders),
            self.message: visit.messages.get(run.name, ""),
            self.curves: curves.of_run(run) + run_views.notices(run, folders),
        }
        return texts | dict(zip(self.details, run_views.details(run, folders), strict=True))

    def _visible_buttons(self, visit: Visit, run: Run) -> dict[gr.Button, bool]:
        return {
            self.stop: run.is_busy and run.status != "stopping",
            self.resume: run.can_resume,
            self.chat: run.status == "finished" and not run.is_reward_model,
            self.edit: not run.is_busy,
            self.remove: not run.is_busy,
            self.confirm: visit.removing == run.name,
            self.keep: visit.removing == run.name,
        }

    def _clicked(self, visit: Visit, event: gr.EventData) -> Updates:
        _keep(visit)
        visit.run_name = str(event.run)
        return self.view.updates(visit)

    def _act(self, visit: Visit, name: str | None, act: Callable[[str], object]) -> None:
        """Do something to a run, and keep a failure under that run's name."""
        try:
            act(self.runs.get_named(name).id)
        except Exception as error:
            visit.messages[str(name)] = self.page.failure("That did not work", error)
        else:
            visit.messages.pop(str(name), None)

    def _resume(self, visit: Visit) -> None:
        _keep(visit)
        name = visit.run_name
        visit.messages[str(name)] = self.page.working("Checking its data…")
        self._act(visit, name, self.runs.resume)

    def _edit(self, visit: Visit, setup: SetupTab, form: tuple[object, ...]) -> Updates | None:
        _keep(visit)
        try:
            return setup.edit(self.runs.get_named(visit.run_name), form)
        except Exception as error:
            visit.messages[str(visit.run_name)] = self.page.failure("Its settings cannot be edited here", error)
            return None

    def _ask(self, visit: Visit) -> None:
        try:
            run = self.runs.get_named(visit.run_name)
            deleted = self.runs.folder_to_delete(run)
        except Exception as error:
            visit.messages[str(visit.run_name)] = self.page.failure("It cannot be removed", error)
            return
        outcome = "It leaves the list. None of your files is deleted."
        if deleted:
            outcome = f"This deletes {run.id} and all that is in it, for good. Exports elsewhere are kept."
        visit.removing = run.name
        visit.messages[run.name] = markup.message("warn", f"Remove {run.name}?", outcome)

    def _remove(self, visit: Visit) -> None:
        name = visit.removing
        visit.removing = None
        self._act(visit, name, self.runs.remove)


def _keep(visit: Visit) -> None:
    """Withdraw the question that Remove asked."""
    if visit.removing is not None:
        visit.messages.pop(visit.removing, None)
        visit.removing = None
