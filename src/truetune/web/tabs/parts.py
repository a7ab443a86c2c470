"""What the tabs share."""

from dataclasses import dataclass
from typing import Any

import gradio as gr

from truetune.web.runs import Runs
from truetune.web.views import markup

# Options of every event: only the named endpoints are API, and waiting is said in words.
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
# For events that load models or collect notices, which are kept by the process and not by the thread.
ONE_AT_A_TIME: dict[str, Any] = QUIET | {"concurrency_id": "models", "concurrency_limit": 1}


@dataclass(frozen=True)
class Page:
    runs: Runs
    blocks: gr.Blocks
    tabs: gr.Tabs
    selected: gr.State  # the id of the run that this browser tab is looking at

    def failure(self, title: str, error: Exception) -> str:
        return markup.message("bad", title, self.runs.folders.short(markup.cause(error)))

    def finished_runs(self, selected: str | None) -> Any:
        """An update for `run_chooser`."""
        names = {run.id: run.name for run in self.runs.all() if run.status == "finished"}
        value = names.get(str(selected), next(iter(names.values()), None))
        return gr.update(choices=list(names.values()), value=value)


def html(value: str = "", **options: Any) -> gr.HTML:
    return gr.HTML(value, **{"apply_default_css": False, "elem_classes": "tt", "js_on_load": None} | options)


def run_chooser(elem_id: str) -> gr.Dropdown:
    return gr.Dropdown([], label="Finished run", allow_custom_value=True, interactive=True, elem_id=elem_id)
