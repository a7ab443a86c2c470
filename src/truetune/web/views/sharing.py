"""Exports and pushes as HTML."""

from dataclasses import replace

from truetune.errors import InputError
from truetune.notices import Notice
from truetune.reporting.card import is_local, public_name
from truetune.web import download
from truetune.web.exports import AS_TRAINED, Export, Exports, Form, Task
from truetune.web.folders import Folders, read_json
from truetune.web.run import Run
from truetune.web.views import markup
from truetune.web.views.wording import Controls, for_page

CONTROLS = Controls(
    {
        "to": "Folder",
        "format": "In what form?",
        "dtype": "In what form?",
        "quantize": "In what form?",
        "hub_model_id": "Repository",
        "hub_private_repo": "Keep it private",
    }
)
# By a notice's code, where the usual remedy is a command for a terminal.
_REMEDIES = {
    "push_failed": "Press Push to try again.",
    "no_llama_cpp": "Install it on the machine that serves this page, so that it is on PATH, and press Export again.",
}
_NOTHING_YET = markup.empty("Nothing exported yet", "Choose a run and a form, and press Export.")


def outcome(exports: Exports, run: Run, form: Form) -> str:
    """Show all that was made, or is being made, of this run in this form."""
    folders = exports.folders
    tasks = exports.tasks_of(run, form)
    parts = [_task(task, folders) for task in tasks]
    try:
        export = exports.latest(run, form)
    except InputError as error:
        return markup.message("bad", "Earlier exports cannot be listed", str(error))
    if export is not None and export.has_its_weights:
        parts.append(_export(export, run, form, folders))
    elif export is not None and not tasks:
        gone = f"The weights in {folders.short(export.folder)} were changed or removed after it was made."
        parts.append(markup.message("warn", "The last export is gone", gone, "Press Export to make another."))
    base = local_base(run)
    if form == AS_TRAINED and base is not None:
        parts.append(
            markup.message(
                "warn",
                "This adapter does not load by itself on another computer",
                f"Its base model is a folder here, {folders.short(base)}. The download names it {public_name(base)}, "
                "and does not hold it. One whole model needs nothing else.",
            )
        )
    return "".join(parts) or _NOTHING_YET


def other_work(exports: Exports, run: Run | None, form: Form) -> str:
    """List the work on other runs and forms that is under way, or has ended unseen."""
    in_view = exports.tasks_of(run, form) if run is not None else []
    lines = []
    for task in exports.tasks:
        if task in in_view or task.was_shown:
            continue
        work = "The export" if task.request.repository is None else "The push"
        if not task.is_done:
            state = "is under way."
        elif task.error is None:
            state = "is done. Choose that run and form to see it."
        else:
            state = "failed. Choose that run and form to see why."
        lines.append(f"{work} of {task.request.run_name} as “{task.request.form.label}” {state}")
    if not lines:
        return ""
    return markup.message("note", "Other work", *lines)


def local_base(run: Run) -> str | None:
    """Return the base model of a run's adapter, if that is a folder of this machine."""
    config = read_json(run.folder.path / "adapter_config.json")
    if not isinstance(config, dict):
        return None
    base = config.get("base_model_name_or_path")
    if isinstance(base, str) and is_local(base):
        return base
    return None


def _task(task: Task, folders: Folders) -> str:
    is_push = task.request.repository is not None
    name = task.request.run_name
    if not task.is_done:
        patience = "A large model takes a few minutes. Exports take turns, and go on if you leave this page."
        return markup.message("note", f"Pushing {name}…" if is_push else f"Exporting {name}…", patience)
    task.was_shown = True
    if task.error is not None:
        title = "Nothing was pushed" if is_push else "Nothing was exported"
        return markup.message("bad", title, *_worded([task.error], folders))
    if is_push:
        said = [notice for notice in task.notices if notice.code != "local_base"]  # `outcome` says that
        return markup.message("good", f"Pushed {name}", task.address, *_worded(said, folders))
    return ""


def _export(export: Export, run: Run, form: Form, folders: Folders) -> str:
    address = download.address(folders.relative(export.folder), export.weights_stamp)
    link = f'<a class="download" href="{address}" download>Download {markup.text(export.folder.name)}.zip</a>'
    lines = [("form", form.label), *((label, folders.short(value)) for label, value in export.lines)]
    if export.is_edited and form != AS_TRAINED:
        lines.append(("edited", "Some files have changed since. Download and Push take them as they are now."))
    card = markup.card(f"The model of {run.name} is ready", link + markup.table(lines))
    if not export.notices:
        return card
    return card + markup.message("warn", "Worth a look", *_worded(export.notices, folders))


def _worded(notices: list[Notice], folders: Folders) -> list[str]:
    notices = [replace(notice, remedy=_REMEDIES.get(notice.code, notice.remedy)) for notice in notices]
    return for_page(notices, folders, CONTROLS)
