"""The first tab: model, data and settings; then Check and Train."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import gradio as gr

from truetune import console
from truetune.config import dump_settings
from truetune.config.code import BUILT_IN_REWARDS, REGEX
from truetune.config.flags import to_command
from truetune.config.manual import default_text
from truetune.config.schema import FIELDS, GROUPS
from truetune.errors import InputError
from truetune.web import form
from truetune.web.tabs.parts import LONG, QUIET, Page, html
from truetune.web.views import markup
from truetune.web.views.preview import preview
from truetune.web.views.wording import FOLDED_TITLE, for_page

_NO_PREVIEW = markup.empty(
    "See it before you train",
    "Press Check to see the exact text that the model will learn, any rows that would be left out, "
    "and whether it all fits in this computer's memory.",
)
_CHECKING = "Reading the model's description and your data…", "The first time takes longest."
_STALE = markup.message(
    "warn", "You have changed something since this check. Press Check again to bring it up to date."
)


class SetupTab:
    def __init__(self, page: Page) -> None:
        self.page, self.folders = page, page.runs.folders
        self.fields: dict[str, Any] = {}
        self.checked = gr.State()  # the form as it was when it was last checked
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                upload = self._steps()
            with gr.Column(scale=3, min_width=340):
                html(markup.heading("Check it, then train"))
                with gr.Row(elem_classes="buttons"):
                    check, train = gr.Button("Check", size="lg"), gr.Button("Train", variant="primary", size="lg")
                self.message = html(elem_id="setup-message")
                self.stale = html()
                self.preview = html(_NO_PREVIEW, elem_id="preview")
        with gr.Accordion(FOLDED_TITLE, open=False):
            self._folded_fields()
        with gr.Accordion("The same run from a terminal", open=False):
            shown: dict[str, Any] = {"interactive": False, "buttons": ["copy"], "elem_classes": "code"}
            command = gr.Textbox(label="Command", elem_id="command", info="Run it in the workspace.", **shown)
            yaml = gr.Textbox(
                label="YAML", elem_id="yaml", info="Save it as run.yaml, then: `truetune train run.yaml`", **shown
            )

        inputs = set(self.fields.values())
        upload.upload(self._upload, upload, [upload, self.fields["data"], self.message], **QUIET)
        check.click(self._check, inputs, [self.preview, self.stale, self.message, self.checked], **LONG)
        train.click(self._train, inputs, [self.message, page.selected, page.tabs], **LONG)
        goal, for_goal = self.fields["goal"], [self.fields[name] for name in form.FOR_GOAL]
        goal.input(_shown_for, goal, for_goal, trigger_mode="always_last", **QUIET)
        changes = [field.change for field in inputs]
        outputs = [command, yaml, self.stale]
        gr.on(changes, self._describe, inputs | {self.checked}, outputs, trigger_mode="always_last", **QUIET)
        page.blocks.load(self._models, None, [self.fields["model"], self.fields["teacher_model"]], **QUIET)

    def edit_on(self, click: Any, run_id: gr.State, message: gr.HTML) -> None:
        """Make a button of another tab fill the form from a run. `message` is where it says that it cannot."""
        outputs = {*self.fields.values(), self.message, self.preview, self.checked, self.page.tabs, message}

        def edit(values: dict[Any, Any]) -> dict[Any, Any]:
            try:
                return self._edit(values[run_id], self._form(values))
            except Exception as error:
                return {message: self.page.failure("Its settings cannot be edited here", error)}

        click(edit, {run_id, *self.fields.values()}, outputs, **QUIET)

    def _edit(self, id: str | None, before: dict[str, Any]) -> dict[Any, Any]:
        run = self.page.runs.get(id)
        settings = run.settings_as_given()
        filled = form.from_settings(settings, self.folders, self.page.runs.name_for_retry(run))
        folded = ", ".join(form.folded_settings(filled))
        note = markup.message(
            "note",
            f"These are the settings of {run.name}",
            "Change what you need, and press Train.",
            folded and f"These are under “{FOLDED_TITLE}”, and win over the choices in view: {folded}.",
        )
        if run.status == "failed":
            note += self.page.failure("It failed because", InputError(str(run.cause)))
        if lost := form.not_carried(settings, filled, self.folders):
            note += self.page.failure("Not as they were", InputError(f"The form cannot hold its {', '.join(lost)}."))
        shown = dict(zip(form.FOR_GOAL, _shown_for(filled["goal"]), strict=True))
        # Each field that is set sends a request, and one for every field would hang the browser.
        changed = [name for name in self.fields if name in shown or (filled[name] or "") != (before[name] or "")]
        updates = {self.fields[name]: shown.get(name, gr.update()) | {"value": filled[name]} for name in changed}
        rest = {self.message: note, self.preview: _NO_PREVIEW, self.checked: None}
        return updates | rest | {self.page.tabs: gr.Tabs(selected="setup")}

    def _steps(self) -> gr.File:
        html(markup.heading("Choose a model to start from"))
        self.fields["model"] = gr.Dropdown(
            list(form.SUGGESTED_MODELS),
            allow_custom_value=True,
            label=form.LABELS["model"],
            info="Pick one, or type a Hugging Face name or a folder. The first is small enough for a laptop.",
        )
        html(markup.heading("Add your data", "Questions and answers, chats, preferred answers, or plain text."))
        with gr.Group():
            upload = gr.File(label="JSON, JSONL, CSV, Parquet or text", height=130, elem_id="upload")
            self.fields["data"] = gr.Textbox(
                label=form.LABELS["data"], placeholder="Or type a file, a folder or a Hugging Face dataset", max_lines=4
            )
        html(markup.heading("Decide how to train", "The defaults suit most runs."))
        with gr.Group():
            self._goal()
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
        return upload

    def _goal(self) -> None:
        goals = list(form.GOALS)
        self.fields["goal"] = gr.Radio(goals, value=goals[0], label=form.GOAL_LABEL)
        typed: dict[str, Any] = {"value": None, "allow_custom_value": True, "visible": False, "interactive": True}
        self.fields["teacher_model"] = gr.Dropdown(
            [], label=form.LABELS["teacher_model"], info="A better model with the same tokenizer.", **typed
        )
        self.fields["reward_funcs"] = gr.Dropdown(
            [name for name in BUILT_IN_REWARDS if not name.startswith(REGEX)],
            multiselect=True,
            label=form.LABELS["reward_funcs"],
            info="`exact_match` and `math` compare with each row's answer. Or type `regex:PATTERN`, and press Enter.",
            **typed,
        )

    def _folded_fields(self) -> None:
        html(markup.hint("A blank field keeps its default. What you set here wins over the choices above."))
        for group in GROUPS:
            names = [field.name for field in fields(group) if field.name in form.FOLDED]
            with gr.Accordion(group.__doc__, open=False), gr.Row(elem_classes="settings"):
                self.fields |= {name: _field(name) for name in names}

    def _form(self, values: dict[Any, Any]) -> dict[str, Any]:
        return {name: values[field] for name, field in self.fields.items()}

    def _models(self) -> Any:
        names = [*form.SUGGESTED_MODELS, *form.local_models(self.folders)]
        return gr.update(choices=names), gr.update(choices=names)

    def _upload(self, file: str) -> tuple[Any, ...]:
        try:
            return None, form.keep_upload(self.folders, file), ""
        except Exception as error:
            return None, gr.skip(), self.page.failure("The file could not be kept", error)

    def _describe(self, values: dict[Any, Any]) -> tuple[str, str, str]:
        checked, filled = values[self.checked], self._form(values)
        stale = _STALE if checked and checked != _what_is_checked(filled) else ""
        try:
            with console.recorded_notices():  # else they would join those of another event
                settings = form.to_settings(filled)
        except InputError as error:
            return f"# {error}", "", stale
        return to_command(settings), dump_settings(settings, only_changed=True), stale

    def _check(self, values: dict[Any, Any]) -> Iterator[tuple[Any, ...]]:
        yield self.page.working(*_CHECKING), "", "", None
        filled = self._form(values)
        try:
            with console.recorded_notices() as notices:
                settings = self.page.runs.for_new_run(form.to_settings(filled))
            with self.page.runs.turns.take("another check"):
                shown = preview(settings, self.folders, notices)
        except Exception as error:
            shown = self.page.failure("This cannot be trained yet", error, form.labels(filled))
        yield shown, gr.skip(), gr.skip(), _what_is_checked(filled)

    def _train(self, values: dict[Any, Any]) -> Iterator[tuple[Any, ...]]:
        yield self.page.working(*_CHECKING), gr.skip(), gr.skip()
        filled = self._form(values)
        try:
            with console.recorded_notices() as notices:
                settings = form.to_settings(filled)
            started = self.page.runs.start(settings)
        except Exception as error:
            yield self.page.failure("The run was not started", error, form.labels(filled)), gr.skip(), gr.skip()
            return
        if notices:  # the run does not repeat them, so they stay in view
            said = (for_page(notice, self.folders) for notice in notices)
            yield markup.message("warn", "The run has started. Worth a look", *said), started, gr.skip()
        else:
            yield "", started, gr.Tabs(selected="watch")


def _shown_for(goal: str) -> list[Any]:
    return [gr.update(visible=form.GOALS.get(goal) == objective) for objective in form.FOR_GOAL.values()]


def _what_is_checked(filled: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in filled.items() if value not in (None, "", [])}


def _field(name: str) -> Any:
    """A control made from the setting's own declaration."""
    field = FIELDS[name]
    options = {"label": name, "info": field.metadata["help"]}
    if isinstance(field.default, bool):
        return gr.Checkbox(field.default, **options)
    if choices := form.choices(name):
        return gr.Dropdown([(f"default: {default_text(field)}", ""), *choices], value="", filterable=False, **options)
    if name in form.PARAGRAPHS:
        return gr.Textbox(lines=2, **options)
    if name in form.ONE_A_LINE:
        return gr.Textbox(lines=2, placeholder="one a line", **options)
    chosen_above = name in ("lora_r", "eval_fraction", "output_dir")
    return gr.Textbox(placeholder="as chosen above" if chosen_above else default_text(field), max_lines=1, **options)
