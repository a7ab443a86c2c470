"""The page's exports and pushes. Each is filed under the run and form that it is of, and done in the background."""

import hashlib
import json
import threading
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from truetune import files
from truetune.errors import InputError, check_version, notice_of
from truetune.exporting import hub
from truetune.exporting.command import export
from truetune.exporting.formats import FORMATS
from truetune.exporting.writer import Offer
from truetune.model.weights import checksums
from truetune.notices import Notice, recorded_notices
from truetune.runs.models.saved import saved_spec_in
from truetune.web import confine, download
from truetune.web.folders import read_json
from truetune.web.run import Run
from truetune.web.runs import Runs

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Form:
    """A form in which a model is shared."""

    label: str
    format: str | None = None  # None for the run's own files
    dtype: str | None = None
    quantize: str | None = None

    @property
    def short_name(self) -> str | None:
        """What tells it from the other forms, for a folder's name."""
        return self.quantize or self.dtype or self.format

    @property
    def needs_adapter(self) -> bool:
        return self.format is not None and FORMATS[self.format].needs_adapter


def _export_forms() -> list[Form]:
    """List what the formats offer. The quantisation schemes, which few of the page's users need, come last."""
    forms = []
    for name, each in FORMATS.items():
        for offer in each.offers or [Offer(each.summary)]:
            forms.append(Form(offer.label, name, offer.dtype, offer.quantize))
    return sorted(forms, key=lambda form: form.quantize is not None)


AS_TRAINED = Form("As it was trained")
FORMS = (*_export_forms(), AS_TRAINED)
MERGED = FORMS[0]


@dataclass(frozen=True)
class Export:
    """A folder that holds a run's model, with its stamps from the time that it was written."""

    folder: Path
    weights_stamp: str
    files_stamp: str
    lines: list[tuple[str, str]]
    notices: list[Notice]

    @property
    def has_its_weights(self) -> bool:
        return download.weights_stamp(self.folder) == self.weights_stamp

    @property
    def is_edited(self) -> bool:
        return download.files_stamp(self.folder) != self.files_stamp


@dataclass(frozen=True)
class Request:
    """What one press of Export or Push asks for."""

    run_name: str
    form: Form
    folder: str = ""  # "" for a new one under exports/
    repository: str | None = None  # None unless it is a push
    private: bool = True


@dataclass
class Task:
    """One export or push, and its outcome."""

    request: Request
    run_stamp: str  # tells the run from a later one of the same name
    is_done: bool = False
    error: Notice | None = None
    address: str = ""  # of the repository, after a push
    notices: list[Notice] = field(default_factory=list)  # of the push
    was_shown: bool = False  # since it ended


class Exports:
    """Starts exports and pushes, and keeps their outcomes."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.folders = runs.folders
        self.tasks: list[Task] = []

    def submit(self, run: Run, request: Request) -> None:
        """Start the work, unless the same is under way. It takes the place of what was said of this run and form."""
        if any(task.request == request and not task.is_done for task in self.tasks):
            return
        superseded = [task for task in self.tasks_of(run, request.form) if task.is_done]
        task = Task(request, download.weights_stamp(run.folder.path))
        self.tasks = [other for other in self.tasks if other not in superseded] + [task]
        threading.Thread(target=self._work, args=(run, task), daemon=True).start()

    def tasks_of(self, run: Run, form: Form) -> list[Task]:
        stamp = download.weights_stamp(run.folder.path)
        return [
            task
            for task in self.tasks
            if task.request.run_name == run.name and task.request.form == form and task.run_stamp == stamp
        ]

    def latest(self, run: Run, form: Form) -> Export | None:
        """Return the latest export of this run in this form, which an earlier server may have made."""
        file = self._record_file(run, form)
        record = read_json(file)
        if not isinstance(record, dict):
            return None
        check_version(str(file), record.get("format_version"), FORMAT_VERSION)
        if record.get("run_stamp") != download.weights_stamp(run.folder.path):
            return None
        try:
            return Export(
                self.folders.workspace / record["folder"],
                record["weights_stamp"],
                record["files_stamp"],
                [(label, value) for label, value in record["lines"]],
                [Notice.from_json(notice) for notice in record["notices"]],
            )
        except (KeyError, TypeError, ValueError):  # the next export writes it anew
            return None

    def _work(self, run: Run, task: Task) -> None:
        request = task.request
        try:
            if request.repository is None:
                self._export(run, request)
            else:
                self._push(run, task, request.repository)
        except Exception as error:
            task.error = notice_of(error)
        task.is_done = True

    def _push(self, run: Run, task: Task, repository: str) -> None:
        if not repository:
            raise InputError("The repository has no name.", remedy="Fill in `hub_model_id`, as your-name/my-model.")
        with recorded_notices(task.notices):
            hub.open_repository(repository, task.request.private)  # before the long part
        made = self._export(run, task.request)
        with recorded_notices(task.notices):
            task.address = hub.push(made.folder, repository, task.request.private)

    def _export(self, run: Run, request: Request) -> Export:
        if request.form.format is None:
            return self._own_files(run, request)
        with self.runs.turns.take("an export"):
            earlier = self.latest(run, request.form)
            if earlier is not None and self._serves(earlier, request):
                return earlier
            source = confine.model(self.folders, "run", run.id)
            is_qlora = saved_spec_in(run.folder.path).quantization is not None
            if is_qlora and self.runs.device_is_wanted():
                raise InputError("Exporting a quantised run needs the device, and a run is using it. Try again later.")
            folder = self.folders.writable("Folder", request.folder or self._unused_folder(run, request.form))
            form = request.form
            device = "cpu" if form.quantize and self.runs.device_is_wanted() else None  # a run has the GPU
            # Chat answered with the quantised weights. Merged into the original ones, it would be another model.
            dequantize = True if is_qlora and not form.needs_adapter else None
            with recorded_notices() as notices:
                result = export(
                    source,
                    folder,
                    str(form.format),
                    dtype=form.dtype,
                    quantize=form.quantize,
                    dequantize=dequantize,
                    device=device,
                )
            in_the_zip = replace(result, files=tuple(hub.shareable_files(folder)))
            return self._record(run, request.form, folder, in_the_zip.lines(), notices)

    def _serves(self, earlier: Export, request: Request) -> bool:
        """Return whether an export can be used again. A push takes one whose card or config has been edited, too."""
        if request.folder and self.folders.writable("Folder", request.folder) != earlier.folder:
            return False
        if request.repository is None:
            return not earlier.is_edited
        return earlier.has_its_weights

    def _own_files(self, run: Run, request: Request) -> Export:
        """Share the run's folder as it is. Nothing is loaded, so its base need not be there."""
        if request.folder:
            raise InputError("The model as it was trained stays in its run's folder.", remedy="Leave `to` blank.")
        folder = self.folders.writable("run", run.id)
        lines = [("folder", str(folder)), ("files", ", ".join(hub.model_files(folder)))]
        with recorded_notices() as notices:
            checksums.verify(folder)
        return self._record(run, request.form, folder, lines, notices)

    def _record(self, run: Run, form: Form, folder: Path, lines: list[tuple[str, str]], said: list[Notice]) -> Export:
        made = Export(folder, download.weights_stamp(folder), download.files_stamp(folder), lines, said)
        record = {
            "format_version": FORMAT_VERSION,
            "run_stamp": download.weights_stamp(run.folder.path),
            "folder": self.folders.relative(folder),
            "weights_stamp": made.weights_stamp,
            "files_stamp": made.files_stamp,
            "lines": lines,
            "notices": [notice.to_json() for notice in said],
        }
        files.write_text(self._record_file(run, form), json.dumps(record))
        return made

    def _record_file(self, run: Run, form: Form) -> Path:
        key = json.dumps([run.id, form.format, form.quantize or form.dtype])
        return self.folders.private / "exports" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"

    def _unused_folder(self, run: Run, form: Form) -> str:
        stem = f"exports/{run.folder.path.name}-{form.short_name}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in names if not (self.folders.workspace / name).exists())
