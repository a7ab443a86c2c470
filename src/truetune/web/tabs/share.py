"""Export, download and push."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import gradio as gr

from truetune import console
from truetune.errors import InputError
from truetune.export import hub
from truetune.export.command import export_run
from truetune.web import confine, download
from truetune.web.runs import Run
from truetune.web.tabs.parts import ONE_AT_A_TIME, QUIET, Page, html, run_chooser
from truetune.web.views import markup

AS_TRAINED = "As it was trained"
FORMS: dict[str, tuple[str, str | None] | None] = {
    "One whole model, for transformers or vLLM": ("merged", None),
    "GGUF, for Ollama, LM Studio or llama.cpp": ("gguf", "f16"),
    "GGUF at half the size (8 bits)": ("gguf", "q8_0"),
    AS_TRAINED: None,
}


class ShareTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page, self.folders = page, page.runs.folders
        self._exports: dict[object, tuple[Path, str]] = {}
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                html(markup.heading("Take the model with you"))
                with gr.Group():
                    run = run_chooser("share-run")
                    form = gr.Radio(list(FORMS), value=next(iter(FORMS)), label="In what form?")
                    target = gr.Textbox(label="Folder", placeholder="automatic, under exports/", max_lines=1)
                export = gr.Button("Export", variant="primary")
                html(markup.heading("Or put it on Hugging Face", "Only the model is sent, never your data."))
                with gr.Group():
                    repository = gr.Textbox(label="Repository", placeholder="your-name/my-model", max_lines=1)
                    private = gr.Checkbox(True, label="Keep it private")
                push = gr.Button("Push")
            with gr.Column(scale=3, min_width=340):
                waiting = markup.empty("Nothing exported yet", "Choose a run and a form, and press Export.")
                outcome = html(waiting, elem_id="shared")
        export.click(self._export, [run, form, target], outcome, **ONE_AT_A_TIME)
        push.click(self._push, [run, form, target, repository, private], outcome, **ONE_AT_A_TIME)
        tab.select(page.finished_runs, page.selected, run, **QUIET)

    def _export(self, name: str | None, form: str, target: str) -> Iterator[str]:
        yield markup.message("note", "Exporting…", "A large model takes a few minutes.")
        try:
            yield self._exported(name, form, target)[1]
        except Exception as error:
            yield self.page.failure("Nothing was exported", error)

    def _push(self, name: str | None, form: str, target: str, repository: str, private: bool) -> Iterator[str]:
        yield markup.message("note", "Pushing…", "A large model takes a few minutes.")
        try:
            self.page.runs.finished(name)
            if not (repository := (repository or "").strip()):
                raise InputError("Name the repository, as your-name/my-model.")
            hub.open_repository(repository, private)  # before the long part
            folder, report = self._exported(name, form, target)
            with console.recorded_notices() as notices:
                address = hub.push(folder, repository, private)
            yield markup.message("good", "Pushed", address, *notices) + report
        except Exception as error:
            yield self.page.failure("Nothing was pushed", error)

    def _exported(self, name: str | None, form: str, target: str) -> tuple[Path, str]:
        """The folder, and a report on it. Export and then Push make one export between them."""
        run, target = self.page.runs.finished(name), (target or "").strip()
        source = confine.model(self.folders, "run", run.id)
        if (kind := FORMS[form]) is None:
            if target:
                raise InputError("The model as it was trained stays in its run's folder. Leave Folder blank.")
            files = ", ".join(hub.shareable_files(run.folder.path))
            return run.folder.path, self._report(run.folder.path, [("folder", source), ("files", files)], [])
        if run.folder.settings().quantized and any(other.is_busy for other in self.page.runs.all()):
            raise InputError("Exporting a quantised run needs the device, and a run is using it. Try again afterwards.")
        key = run.id, (run.folder.path / "state.json").stat().st_mtime_ns, form, target
        if key not in self._exports or not hub.shareable_files(self._exports[key][0]):
            folder = self.folders.writable("Folder", target or self._unused_folder(run, kind[1] or kind[0]))
            with console.recorded_notices() as notices:
                result = export_run(source, folder, kind[0], dtype=kind[1])
            self._exports[key] = folder, self._report(folder, result.lines(), notices)
        return self._exports[key]

    def _unused_folder(self, run: Run, ending: str) -> str:
        names = (f"exports/{run.folder.path.name}-{ending}{f'-{n}' if n > 1 else ''}" for n in count(1))
        return next(name for name in names if not (self.folders.workspace / name).exists())

    def _report(self, folder: Path, lines: list[tuple[str, str]], notices: list[str]) -> str:
        address = download.address(folder.relative_to(self.folders.workspace).as_posix())
        link = f'<a class="download" href="{address}" download>Download {markup.text(folder.name)}.zip</a>'
        table = markup.table((label, self.folders.short(value)) for label, value in lines)
        warning = markup.message("warn", "Worth a look", *map(self.folders.short, notices)) if notices else ""
        return markup.card("Your model is ready", table + link) + warning
