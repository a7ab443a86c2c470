"""The Set up tab: model, data and settings; then Check and Train."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import gradio as gr
from gradio.components import Component

from truetune.config import FIELDS, dump_config
from truetune.config.build import to_command
from truetune.config.code import BUILT_IN_REWARDS, REGEX
from truetune.config.manual import default_text
from truetune.config.run_config import GROUPS
from truetune.errors import InputError
from truetune.notices import recorded_notices
from truetune.web import form, uploads
from truetune.web.form import Filled
from truetune.web.run import Run
from truetune.web.tabs.parts import LONG, QUIET, TYPED, Page, Updates, html
from truetune.web.views import markup
from truetune.web.views.preview import preview
from truetune.web.views.wording import FOLDED_TITLE, Controls

_NO_PREVIEW = markup.empty(
    "See it before you train",
    "Press Check to see the exact text that the model will learn, any rows that would be left out, "
    "and whether it all fits in this computer's memory.",
)
_CHECKING = ("Reading the model's description and your data…", "The first time takes longest.")
_STALE = markup.message(
    "warn", "You have changed something since this check. Press Check again to bring it up to date."
)
_CHOSEN_ABOVE = ("lora_r", "load_in_4bit", "eval_fraction", "output_dir")


class SetupTab:
    """Builds the tab's controls, and answers their events."""

    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page = page
        self.folders = page.folders
        self.fields: dict[str, Component] = {}
        self.checked = gr.State()  # the form that the preview is of
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                self._lay_out_model_and_data()
                self._lay_out_method()
            with gr.Column(scale=3, min_width=340):
                html(markup.heading("Check it, then train"))
                with gr.Row(elem_classes="buttons"):
                    self.check = gr.Button("Check", size="lg")
                    self.train = gr.Button("Train", variant="primary", size="lg")
                self.message = html(elem_id="setup-message")
                self.stale = html(elem_id="stale")
                self.preview = html(_NO_PREVIEW, elem_id="preview")
        with gr.Accordion(FOLDED_TITLE, open=False):
            self._lay_out_folded_fields()
        with gr.Accordion("The same run from a terminal", open=False):
            self.command = _copyable("Command", "command", "Run it in the workspace.")
            self.yaml = _copyable("YAML", "yaml", "Save it as run.yaml, then: `truetune train run.yaml`")

        self.inputs = list(self.fields.values())
        self.edited = [*self.inputs, self.message, self.preview, self.checked, page.tabs]  # what `edit` updates
        self._listen(tab)

    def edit(self, run: Run, values: Sequence[object]) -> Updates:
        """Fill the form from a run, and open this tab. `values` are those that `inputs` have now."""
        before = dict(zip(self.fields, values, strict=True))
        config = run.config_as_given()
        filled = form.from_config(config, self.folders, self.page.runs.name_for_retry(run))

        lines = ["Change what you need, and press Train."]
        folded = form.folded_settings(filled)
        if folded:
            lines.append(f"These are under “{FOLDED_TITLE}”, and win over the choices in view: {', '.join(folded)}.")
        note = markup.message("note", f"These are the settings of {run.name}", *lines)
        if run.status == "failed" and run.cause is not None:
            note += self.page.message("bad", "It failed because", [run.cause])
        lost = form.not_carried(config, filled, self.folders)
        if lost:
            note += markup.message("bad", "Not as they were", f"The form cannot hold its {', '.join(lost)}.")

        updates: Updates = {self.message: note, self.preview: _NO_PREVIEW, self.checked: None}
        updates[self.page.tabs] = gr.Tabs(selected="setup")
        for name, field in self.fields.items():
            if name in form.FOR_GOAL:
                updates[field] = gr.update(value=filled[name], visible=form.is_for_goal(name, filled["goal"]))
            elif (filled[name] or "") != (
                before[name] or ""
            ):  # each update sends a request; all would hang the browser
                updates[field] = gr.update(value=filled[name])
        return updates

    def _lay_out_model_and_data(self) -> None:
        html(markup.heading("Choose a model to start from"))
        self.fields["model"] = gr.Dropdown(
            list(form.SUGGESTED_MODELS),
            label=form.LABELS["model"],
            info="Pick one or an earlier run, or type a Hugging Face name or a folder. The first suits a laptop.",
            **TYPED,
        )
        html(markup.heading("Add your data", "Questions and answers, chats, preferred answers, or plain text."))
        with gr.Group():
            self.upload = gr.File(label="JSON, JSONL, CSV, Parquet or text", height=130, elem_id="upload")
            self.fields["data"] = gr.Textbox(
                label=form.LABELS["data"], placeholder="Or type a file, a folder or a Hugging Face dataset", max_lines=4
            )

    def _lay_out_method(self) -> None:
        html(markup.heading("Decide how to train", "The defaults suit most runs."))
        with gr.Group():
            self._lay_out_goal()
            methods = list(form.METHODS)
            self.fields["method"] = gr.Radio(
                methods, value=methods[0], label=form.METHOD_LABEL, info="An adapter is quicker and needs less memory."
            )
            with gr.Row():
                self.fields["num_train_epochs"] = gr.Number(1, label=form.LABELS["num_train_epochs"], min_width=120)
                self.fields["learning_rate"] = gr.Textbox(
                    label=form.LABELS["learning_rate"], placeholder="automatic", min_width=120
                )
            self.fields["name"] = gr.Textbox(label=form.LABELS["output_dir"], placeholder="automatic", max_lines=1)
            self.fields["hold_out"] = gr.Checkbox(True, label=form.LABELS["eval_fraction"])

    def _lay_out_goal(self) -> None:
        goals = list(form.GOALS)
        info = "Answers are learned as they are (SFT), and chosen ones over rejected ones (DPO)."
        self.goal = gr.Radio(goals, value=goals[0], label=form.GOAL_LABEL, info=info)
        self.fields["goal"] = self.goal
        self.fields["teacher_model"] = gr.Dropdown(
            [],
            value=None,
            visible=False,
            label=form.LABELS["teacher_model"],
            info="A better model with the same tokenizer.",
            **TYPED,
        )
        self.fields["reward_funcs"] = gr.Dropdown(
            [name for name in BUILT_IN_REWARDS if not name.startswith(REGEX)],
            value=None,
            visible=False,
            multiselect=True,
            allow_custom_value=True,
            interactive=True,
            label=form.LABELS["reward_funcs"],
            info="`exact_match` and `math` compare with each row's answer. Or type `regex:PATTERN`, and press Enter.",
        )

    def _lay_out_folded_fields(self) -> None:
        html(markup.hint("A blank field keeps its default. What you set here wins over the choices above."))
        for group in GROUPS:
            with gr.Accordion(group.__doc__, open=False), gr.Row(elem_classes="settings"):
                for field in fields(group):
                    if field.name in form.FOLDED:
                        self.fields[field.name] = _control(field.name)

    def _listen(self, tab: gr.Tab) -> None:
        page = self.page
        inputs = set(self.inputs)
        describe = (self._describe, inputs | {self.checked}, [self.command, self.yaml, self.stale])
        gr.on([field.change for field in self.inputs], *describe, trigger_mode="always_last", **QUIET)
        checked = [self.preview, self.stale, self.message, self.checked]
        # The form can change during a check, so it is compared again at the end.
        self.check.click(self._check, inputs, checked, trigger_mode="always_last", **LONG).then(*describe, **QUIET)
        self.train.click(self._train, inputs | {page.visit}, [self.message, page.tabs], **LONG)
        self.upload.upload(self._keep_upload, self.upload, [self.upload, self.fields["data"], self.message], **QUIET)
        for_goal = [self.fields[name] for name in form.FOR_GOAL]
        self.goal.input(_shown_for, self.goal, for_goal, trigger_mode="always_last", **QUIET)
        offered = gr.State()
        choosers = [self.fields["model"], self.fields["teacher_model"]]
        gr.on([page.blocks.load, tab.select], self._offer_models, offered, [offered, *choosers], **QUIET)

    def _filled(self, values: Updates) -> Filled:
        return {name: values[field] for name, field in self.fields.items()}

    def _offer_models(self, offered: list[str] | None) -> list[object] | dict[str, Any]:
        """List the models, with the runs that have finished since. A list that has not changed could undo typing."""
        names = [*form.SUGGESTED_MODELS, *self.folders.local_models()]
        if names == offered:
            return gr.skip()
        return [names, gr.update(choices=names), gr.update(choices=names)]

    def _keep_upload(self, file: str) -> Updates:
        try:
            return {self.upload: None, self.fields["data"]: uploads.keep_upload(self.folders, file), self.message: ""}
        except Exception as error:
            return {self.upload: None, self.message: self.page.failure("The file could not be kept", error)}

    def _describe(self, values: Updates) -> Updates:
        """Give the form as a command and as YAML, and say if the preview is of another form."""
        filled = self._filled(values)
        checked = values[self.checked]
        updates: Updates = {self.stale: _STALE if checked and checked != _without_blanks(filled) else ""}
        try:
            with recorded_notices():  # else they would join those of another event
                config = form.to_config(filled, self.folders)
        except InputError as error:
            return updates | {self.command: f"# {error}", self.yaml: ""}
        return updates | {self.command: to_command(config), self.yaml: dump_config(config, only_changed=True)}

    def _check(self, values: Updates) -> Iterator[Updates]:
        yield {self.preview: self.page.working(*_CHECKING), self.stale: "", self.message: "", self.checked: None}
        filled = self._filled(values)
        runs = self.page.runs
        try:
            with recorded_notices() as notices:
                config = runs.for_new_run(form.to_config(filled, self.folders))
            with runs.turns.take("another check"):
                shown = preview(config, runs, notices)
        except Exception as error:
            shown = self.page.failure("This cannot be trained yet", error, _controls(filled))
        yield {self.preview: shown, self.checked: _without_blanks(filled)}

    def _train(self, values: Updates) -> Iterator[Updates]:
        yield {self.message: self.page.working(*_CHECKING)}
        filled = self._filled(values)
        visit = values[self.page.visit]
        try:
            with recorded_notices() as notices:
                config = form.to_config(filled, self.folders)
            id = self.page.runs.start(config)
        except Exception as error:
            yield {self.message: self.page.failure("The run was not started", error, _controls(filled))}
            return
        is_in_view = visit.tab == "setup"  # in another tab, the user is at work on another run
        if is_in_view:
            visit.run_name = Run.name_of(id)
        if notices:  # the run does not repeat them, so they stay in view
            yield {self.message: self.page.message("warn", "The run has started. Worth a look", notices)}
        elif is_in_view:
            yield {self.message: "", self.page.tabs: gr.Tabs(selected="watch")}
        else:
            yield {self.message: markup.message("good", f"{Run.name_of(id)} has started", "Watch shows how it stands.")}


def _controls(filled: Filled) -> Controls:
    return Controls(form.labels(filled), has_folded_settings=True)


def _shown_for(goal: str) -> list[dict[str, Any]]:
    return [gr.update(visible=form.is_for_goal(name, goal)) for name in form.FOR_GOAL]


def _without_blanks(filled: Filled) -> Filled:
    return {name: value for name, value in filled.items() if value not in (None, "", [])}


def _copyable(label: str, elem_id: str, info: str) -> gr.Textbox:
    return gr.Textbox(label=label, elem_id=elem_id, info=info, interactive=False, buttons=["copy"], elem_classes="code")


def _control(name: str) -> Component:
    """Make a control from the setting's own declaration."""
    field = FIELDS[name]
    help = field.metadata["help"]
    default = "as chosen above" if name in _CHOSEN_ABOVE else default_text(field)
    choices = form.choices(name)
    if isinstance(field.default, bool):
        return gr.Checkbox(field.default, label=name, info=help)
    if choices:
        return gr.Dropdown([(f"default: {default}", ""), *choices], value="", filterable=False, label=name, info=help)
    if name in form.PARAGRAPHS:
        return gr.Textbox(lines=2, label=name, info=help)
    if name in form.ONE_A_LINE:
        return gr.Textbox(lines=2, placeholder="one a line", label=name, info=help)
    return gr.Textbox(placeholder=default, max_lines=1, label=name, info=help)
