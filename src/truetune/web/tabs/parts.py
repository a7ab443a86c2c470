"""What the tabs share: the visit, and the views that are drawn from it."""

import time
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import gradio as gr
from gradio.blocks import Block
from gradio.components import Component
from gradio.events import Dependency

from truetune.errors import notice_of
from truetune.notices import Notice
from truetune.web.run import Run
from truetune.web.runs import Runs
from truetune.web.views import markup
from truetune.web.views.wording import SETUP, Controls, for_page
from truetune.web.visits import Visit, Visits

Updates = dict[Block, Any]  # for each component, a value or a `gr.update`
Trigger = Callable[..., Dependency]  # such as `button.click`

# Options of every event: only the named endpoints are API, and waiting is said in words.
QUIET: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
# For long work. It waits for its turn after saying so, and never unseen in Gradio's queue.
LONG: dict[str, Any] = QUIET | {"concurrency_limit": None}
# For the short events that read or change the visit. They are taken one at a time, in order.
IN_ORDER: dict[str, Any] = QUIET | {"concurrency_id": "visit", "concurrency_limit": 1}
# For a dropdown that also takes free text. page.js looks for the class.
TYPED: dict[str, Any] = {"allow_custom_value": True, "interactive": True, "elem_classes": "typed"}

_SECONDS_BETWEEN_LOOKS = 2


class View:
    """A tab's components that show the visit. `draw` gives all of them, and only what has changed is sent."""

    def __init__(self, visit: gr.State, components: Sequence[Block], draw: Callable[[Visit], Updates]) -> None:
        self.components = list(components)
        self._visit = visit
        self._draw = draw

    def updates(self, visit: Visit) -> Updates:
        changed = {}
        for component, value in self._draw(visit).items():
            if visit.drawn.get(component) != value:
                visit.drawn[component] = copy(value)  # Gradio takes an update apart
                changed[component] = _dated(component, value)
        return changed or {self.components[0]: gr.skip()}

    def on(
        self,
        triggers: Sequence[Trigger],
        change: Callable[..., Updates | None],
        inputs: Sequence[Component] = (),
        outputs: Sequence[Block] = (),
    ) -> Dependency:
        """Call `change(visit, *inputs)` on each of these events, and then draw. It may return updates for `outputs`."""

        def handle(visit: Visit, *values: object) -> Updates:
            own = change(visit, *values) or {}
            return self.updates(visit) | own

        all_outputs = [*self.components, *outputs]
        return gr.on(triggers, handle, [self._visit, *inputs], all_outputs, trigger_mode="multiple", **IN_ORDER)

    def draw_on(self, trigger: Trigger) -> None:
        """Draw on this event, unless the last such drawing is still on its way."""
        trigger(self.updates, self._visit, self.components, **IN_ORDER)


def _dated(component: Block, value: object) -> object:
    """Mark HTML with its place and time. The browser can get an earlier drawing last, and page.js then drops it."""
    if isinstance(component, gr.HTML):
        return f"<!--{id(component)} {time.monotonic()}-->{value}"
    return value


class Page:
    """The frame that holds the tabs."""

    def __init__(self, runs: Runs, blocks: gr.Blocks) -> None:
        self.runs = runs
        self.folders = runs.folders
        self.blocks = blocks
        self.visit = gr.State(Visit())  # each page load gets a copy, which events change in place
        self.tabs = gr.Tabs()
        self._visits = Visits()
        self._views: dict[str, View] = {}

    def tab(self, label: str, id: str) -> gr.Tab:
        def opened(visit: Visit) -> None:
            visit.tab = id

        tab = gr.Tab(label, id=id)
        tab.select(opened, self.visit, None, trigger_mode="multiple", **IN_ORDER)
        return tab

    def view(self, tab: gr.Tab, components: Sequence[Block], draw: Callable[[Visit], Updates]) -> View:
        """Make a view that is drawn whole when its tab is opened, and kept up to date while it is open."""
        view = View(self.visit, components, draw)
        self._views[str(tab.id)] = view
        view.on([tab.select], lambda visit: visit.drawn.clear())
        return view

    def go_live(self) -> None:
        """Start the clock, and take up an earlier visit on a reload. Call it after the last tab is built."""
        components = [component for view in self._views.values() for component in view.components]
        gr.Timer(_SECONDS_BETWEEN_LOOKS).tick(self._draw_open_tab, self.visit, components, **IN_ORDER)
        inputs = [self.visit, gr.Textbox(visible=False)]
        with_key = "(visit, key) => [visit, truetune.visitKey()]"
        self.blocks.load(self._arrive, inputs, self.tabs, js=with_key, **IN_ORDER)

    def chosen_run(self, visit: Visit) -> Run | None:
        """Return the run that the visit names. A visit that names none yet is given the newest."""
        if visit.run_name is None:
            visit.run_name = next((run.name for run in self.runs.all()), None)
        return self.runs.named(visit.run_name)

    def choose_run(self, visit: Visit, name: str | None) -> None:
        """Take the name in a run chooser, even an unknown one: the view then says that there is no such run."""
        if name is not None:
            visit.run_name = name.strip()

    def run_chooser(self, tab: gr.Tab, elem_id: str) -> gr.Dropdown:
        """Make a dropdown of the runs. It is filled only when its tab is opened, so it never undoes what is typed."""
        chooser = gr.Dropdown([], label="Run", elem_id=elem_id, **TYPED)
        tab.select(self._run_choices, [self.visit, chooser], chooser, trigger_mode="multiple", **IN_ORDER)
        return chooser

    def message(self, tone: markup.Tone, title: str, notices: Sequence[Notice], controls: Controls = SETUP) -> str:
        return markup.message(tone, title, *for_page(notices, self.folders, controls))

    def failure(self, title: str, error: Exception, controls: Controls = SETUP) -> str:
        return self.message("bad", title, [notice_of(error)], controls)

    def working(self, title: str, detail: str = "") -> str:
        """Say that long work is about to start, and what it waits for."""
        holder = self.runs.turns.holder
        if holder:
            detail = f"It waits for {holder} to end first."
        return markup.message("note", title, detail)

    def _run_choices(self, visit: Visit, shown_name: str | None) -> dict[str, Any]:
        self.chosen_run(visit)
        update = gr.update(choices=[run.name for run in self.runs.all()])
        if visit.run_name != shown_name:
            update["value"] = visit.run_name
        return update

    def _draw_open_tab(self, visit: Visit) -> Updates | dict[str, Any]:
        if visit.tab not in self._views:
            return gr.skip()
        return self._views[visit.tab].updates(visit)

    def _arrive(self, visit: Visit, key: str) -> gr.Tabs | dict[str, Any]:
        opened_already = visit.tab
        self._visits.arrive(str(key), visit)
        if visit.tab == opened_already:
            return gr.skip()
        return gr.Tabs(selected=visit.tab)


def html(value: str = "", elem_id: str | None = None, js_on_load: str | None = None, **options: Any) -> gr.HTML:
    """Make a place for the HTML of `views/`."""
    options |= {"html_template": "${truetune.newest(value)}", "apply_default_css": False}
    return gr.HTML(value, elem_id=elem_id, elem_classes="tt", js_on_load=js_on_load, **options)


def reveal_on(triggers: Sequence[Trigger], elem_id: str) -> None:
    """Scroll an element into view on these events."""
    gr.on(triggers, None, js=f"() => {{ truetune.reveal('#{elem_id}'); }}", api_visibility="private")
