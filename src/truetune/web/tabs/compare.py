"""The Compare tab: several runs' verdicts and curves together."""

from typing import Any

import gradio as gr

from truetune.web.tabs.parts import IN_ORDER, Page, Updates, html
from truetune.web.views import curves, markup, verdicts
from truetune.web.visits import Visit

_MOST_COMPARED = 4


class CompareTab:
    """Builds the tab's controls, and answers their events."""

    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.runs = page.runs
        self.folders = page.folders
        chooser = gr.Dropdown(
            [],
            multiselect=True,
            max_choices=_MOST_COMPARED,
            allow_custom_value=True,  # else Gradio fails on a name that a restarted server has not offered yet
            label="Runs",
            info=f"Up to {_MOST_COMPARED}. The first is held against each of the others.",
            elem_id="compared",
        )
        self.charts = html(elem_id="comparison")
        opened = tab.select(self._offer, page.visit, chooser, **IN_ORDER)
        view = page.view(tab, [self.charts], self._draw)
        view.draw_on(opened.then)
        view.on([chooser.change], _choose, [chooser])

    def _offer(self, visit: Visit) -> dict[str, Any]:
        """List the runs that have curves. Unless two of them are chosen already, the newest are."""
        names = [run.name for run in self.runs.all() if run.metrics()]
        visit.compared = [name for name in visit.compared if name in names]
        if len(visit.compared) < 2:
            visit.compared = names[:_MOST_COMPARED]
        return gr.update(choices=names, value=visit.compared)

    def _draw(self, visit: Visit) -> Updates:
        runs = {run.name: run for run in self.runs.all()}
        chosen = [runs[name] for name in visit.compared if name in runs]
        shown = verdicts.of_runs(chosen, self.folders) + curves.comparison(chosen)
        unknown = [name for name in visit.compared if name not in runs]
        if unknown:
            shown = markup.message("bad", f"There is no run named {' or '.join(unknown)}") + shown
        return {self.charts: shown}


def _choose(visit: Visit, names: list[str] | None) -> None:
    visit.compared = list(names or ())
