"""The Share tab: export, download and push."""

from typing import Any

import gradio as gr

from truetune.web.exports import AS_TRAINED, FORMS, MERGED, Exports, Form, Request
from truetune.web.run import Run
from truetune.web.tabs.parts import IN_ORDER, Page, Updates, html, reveal_on
from truetune.web.views import markup, run_views, sharing
from truetune.web.visits import Visit


class ShareTab:
    """Builds the tab's controls, and answers their events."""

    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self.page = page
        self.exports = Exports(page.runs)
        labels = sharing.CONTROLS.labels
        with gr.Row():
            with gr.Column(scale=2, min_width=340):
                html(markup.heading("Take the model with you"))
                self.note = html(elem_id="share-note")
                with gr.Group():
                    chooser = page.run_chooser(tab, "share-run")
                    self.form = gr.Radio([form.label for form in FORMS], value=MERGED.label, label=labels["format"])
                    folder = gr.Textbox(label=labels["to"], placeholder="automatic, under exports/", max_lines=1)
                export = gr.Button("Export", variant="primary")
                html(markup.heading("Or put it on Hugging Face", "Only the model is sent, never your data."))
                with gr.Group():
                    repository = gr.Textbox(label=labels["hub_model_id"], placeholder="your-name/my-model", max_lines=1)
                    private = gr.Checkbox(True, label=labels["hub_private_repo"])
                push = gr.Button("Push")
            with gr.Column(scale=3, min_width=340, elem_id="share-result"):
                self.outcome = html(elem_id="shared")
                self.merge_instead = gr.Button("Export one whole model instead", visible=False)
                self.elsewhere = html(elem_id="shared-elsewhere")

        opened = tab.select(self._offer_forms, [page.visit, self.form], self.form, **IN_ORDER)
        view = page.view(tab, [self.note, self.outcome, self.merge_instead, self.elsewhere], self._draw)
        view.draw_on(opened.then)
        view.on([chooser.input], self._choose_run, [chooser], [self.form])
        view.on([self.form.input], _choose_form, [self.form])
        view.on([export.click], self._submit, [chooser, self.form, folder])
        view.on([push.click], self._push, [chooser, self.form, folder, repository, private])
        view.on([self.merge_instead.click], self._merge_instead, [chooser], [self.form])
        reveal_on([export.click, push.click], "share-result")

    def _draw(self, visit: Visit) -> Updates:
        run = self.page.chosen_run(visit)
        note = run_views.limits(run, visit.run_name, "it has no GGUF")
        if run is None or run.status != "finished":
            outcome = note
            note = ""
        else:
            outcome = sharing.outcome(self.exports, run, visit.form)
        needs_base = run is not None and visit.form == AS_TRAINED and sharing.local_base(run) is not None
        return {
            self.note: note,
            self.outcome: outcome,
            self.merge_instead: gr.update(visible=needs_base),
            self.elsewhere: sharing.other_work(self.exports, run, visit.form),
        }

    def _offer_forms(self, visit: Visit, shown_label: str) -> dict[str, Any]:
        """List the chosen run's forms. The value is sent only where it must be: it could undo a click on its way."""
        forms = _forms_of(self.page.chosen_run(visit))
        if visit.form not in forms:
            visit.form = forms[0]
        update = gr.update(choices=[form.label for form in forms])
        if visit.form.label != shown_label:
            update["value"] = visit.form.label
        return update

    def _choose_run(self, visit: Visit, name: str | None) -> Updates:
        self.page.choose_run(visit, name)
        return {self.form: self._offer_forms(visit, visit.form.label)}

    def _submit(
        self,
        visit: Visit,
        name: str | None,
        label: str,
        folder: str,
        repository: str | None = None,
        private: bool = True,
    ) -> None:
        """Queue the work for what the controls show, and make that the visit's run and form."""
        self.page.choose_run(visit, name)
        _choose_form(visit, label)
        run = self.page.chosen_run(visit)
        if run is not None and run.status == "finished":  # else the view says why not
            self.exports.submit(run, Request(run.name, visit.form, (folder or "").strip(), repository, private))

    def _push(self, visit: Visit, name: str | None, label: str, folder: str, repository: str, private: bool) -> None:
        self._submit(visit, name, label, folder, (repository or "").strip(), private)

    def _merge_instead(self, visit: Visit, name: str | None) -> Updates:
        self._submit(visit, name, MERGED.label, "")
        return {self.form: MERGED.label}


def _forms_of(run: Run | None) -> list[Form]:
    if run is None:
        return list(FORMS)
    if run.is_reward_model:
        return [MERGED, AS_TRAINED]
    is_whole = (run.folder.path / "config.json").is_file()
    return [form for form in FORMS if not (is_whole and form.needs_adapter)]


def _choose_form(visit: Visit, label: str) -> None:
    visit.form = next(form for form in FORMS if form.label == label)
