"""Export, download and push."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from truetune import console
from truetune.errors import InputError
from truetune.exporting import hub
from truetune.web import download
from truetune.web.exports import Export, Exports, Form
from truetune.web.runs import Run
from truetune.web.tabs.parts import LONG, QUIET, Page, html
from truetune.web.views import markup, run_views
from truetune.web.views.wording import for_page

FORMS: dict[str, Form] = {
    "One whole model, for transformers or vLLM": ("merged", None),
    "GGUF, for Ollama, LM Studio or llama.cpp": ("gguf", "f16"),
    "GGUF at half the size (8 bits)": ("gguf", "q8_0"),
    "As it was trained": None,
}
LABELS = {"to": "Folder", "hub_model_id": "Repository", "hub_private_repo": "Keep it private"}
LABELS |= dict.fromkeys(("format", "dtype"), "In what form?")
_NOTHING_YET = markup.empty("Nothing exported yet", "Choose a run and a form, and press Export.")
_PATIENCE = "A large model takes a few minutes."


class ShareTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page, self.folders, self.exports = page, page.runs.folders, Exports(page.runs)
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                html(markup.heading("Take the model with you"))
                note = html(elem_id="share-note")
                with gr.Group():
                    run = page.run_chooser(tab, "share-run")
                    form = gr.Radio(list(FORMS), value=next(iter(FORMS)), label=LABELS["format"])
                    target = gr.Textbox(label=LABELS["to"], placeholder="automatic, under exports/", max_lines=1)
                export = gr.Button("Export", variant="primary")
                html(markup.heading("Or put it on Hugging Face", "Only the model is sent, never your data."))
                with gr.Group():
                    repository = gr.Textbox(label=LABELS["hub_model_id"], placeholder="your-name/my-model", max_lines=1)
                    private = gr.Checkbox(True, label=LABELS["hub_private_repo"])
                push = gr.Button("Push")
            with gr.Column(scale=3, min_width=340):
                outcome = html(_NOTHING_YET, elem_id="shared")
        export.click(self._export, [run, form, target], outcome, **LONG)
        push.click(self._push, [run, form, target, repository, private], outcome, **LONG)
        page.follow(tab, self._offer, [form], [note, form])
        page.selected.change(lambda: _NOTHING_YET, None, outcome, **QUIET)

    def _offer(self, selected: str | None, form: str) -> tuple[str, Any]:
        run = self.page.runs.find(selected)
        scores = run is not None and run.is_reward_model
        forms = [label for label, kind in FORMS.items() if not (scores and kind and kind[0] == "gguf")]
        chosen = {} if form in forms else {"value": forms[0]}
        return run_views.limits(run, "it has no GGUF"), gr.update(choices=forms, **chosen)

    def _export(self, name: str | None, form: str, target: str) -> Iterator[str]:
        yield self.page.working("Exporting…", _PATIENCE)
        try:
            run = self.page.runs.finished(name)
            yield self._report(run, self.exports.of(run, FORMS[form], (target or "").strip()))
        except Exception as error:
            yield self.page.failure("Nothing was exported", error, LABELS)

    def _push(self, name: str | None, form: str, target: str, repository: str, private: bool) -> Iterator[str]:
        yield self.page.working("Pushing…", _PATIENCE)
        try:
            run = self.page.runs.finished(name)
            if not (repository := (repository or "").strip()):
                raise InputError("Name the repository, as your-name/my-model.")
            with console.recorded_notices() as notices:
                hub.open_repository(repository, private)  # before the long part
            export = self.exports.of(run, FORMS[form], (target or "").strip())
            with console.recorded_notices() as later:
                address = hub.push(export.folder, repository, private)
            said = self._said([*notices, *later])
            yield markup.message("good", f"Pushed {run.name}", address, *said) + self._report(run, export)
        except Exception as error:
            yield self.page.failure("Nothing was pushed", error, LABELS)

    def _said(self, notices: list[str]) -> list[str]:
        return [for_page(notice, self.folders, LABELS) for notice in dict.fromkeys(notices)]

    def _report(self, run: Run, export: Export) -> str:
        address = download.address(export.folder.relative_to(self.folders.workspace).as_posix(), export.stamp)
        link = f'<a class="download" href="{address}" download>Download {markup.text(export.folder.name)}.zip</a>'
        table = markup.table((label, self.folders.short(value)) for label, value in export.lines)
        warning = markup.message("warn", "Worth a look", *self._said(export.notices)) if export.notices else ""
        return markup.card(f"The model of {run.name} is ready", table + link) + warning
