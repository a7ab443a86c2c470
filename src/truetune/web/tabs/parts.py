"""What the tabs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gradio as gr

from truetune.web import form
from truetune.web.runs import Runs
from truetune.web.views import markup
from truetune.web.views.wording import for_page

# Options of every event: only the named endpoints are API, and waiting is said in words.
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
# For long work. It waits for its turn after saying so, and never unseen in Gradio's queue.
LONG: dict[str, Any] = QUIET | {"concurrency_limit": None}
# For events that read or change the selection, which must be taken in order.
IN_ORDER: dict[str, Any] = QUIET | {"concurrency_id": "selection", "concurrency_limit": 1}


@dataclass(frozen=True)
class Page:
    runs: Runs
    blocks: gr.Blocks
    tabs: gr.Tabs
    selected: gr.State  # the id of the run that this browser tab is looking at

    def failure(self, title: str, error: Exception, labels: Mapping[str, str] = form.LABELS) -> str:
        return markup.message("bad", title, for_page(markup.cause(error), self.runs.folders, labels))

    def working(self, title: str, detail: str = "") -> str:
        holder = self.runs.turns.holder
        return markup.message("note", title, f"It waits for {holder} to end first." if holder else detail)

    def run_chooser(self, tab: gr.Tab, elem_id: str) -> gr.Dropdown:
        """A view of the selection, and a way to change it."""
        chooser = gr.Dropdown([], label="Run", allow_custom_value=True, interactive=True, elem_id=elem_id)
        self.follow(tab, self._choices, [], [chooser])
        outputs = [self.selected, chooser]
        chooser.input(self._choose, [self.selected, chooser], outputs, trigger_mode="always_last", **IN_ORDER)
        return chooser

    def follow(self, tab: gr.Tab, show: Callable[..., Any], inputs: list[Any], outputs: list[Any]) -> None:
        """Call `show` with the selection when that changes, and when the tab is opened."""
        events = [tab.select, self.selected.change]
        gr.on(events, show, [self.selected, *inputs], outputs, trigger_mode="always_last", **IN_ORDER)

    def _choices(self, selected: str | None) -> Any:
        names = {run.id: run.name for run in self.runs.all()}
        return gr.update(choices=list(names.values()), value=names.get(str(selected)))

    def _choose(self, selected: str | None, name: str | None) -> tuple[Any, Any]:
        """Gradio also calls this when the box only loses the focus."""
        chosen = next((run.id for run in self.runs.all() if run.name == name), None)
        if chosen is None:
            return gr.skip(), self._choices(selected)
        return gr.skip() if chosen == selected else chosen, gr.skip()


def html(value: str = "", **options: Any) -> gr.HTML:
    return gr.HTML(value, **{"apply_default_css": False, "elem_classes": "tt", "js_on_load": None} | options)
