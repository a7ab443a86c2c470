"""The page's exports. Export and then Push make one between them, for as long as its files stay as they were."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

from truetune import console
from truetune.errors import InputError
from truetune.exporting import hub
from truetune.exporting.command import export
from truetune.web import confine, download
from truetune.web.runs import Run, Runs

Form = tuple[str, str | None] | None  # a format and a dtype; None for the run's own files


@dataclass(frozen=True)
class Export:
    folder: Path
    stamp: str
    lines: list[tuple[str, str]]
    notices: list[str]


class Exports:
    def __init__(self, runs: Runs) -> None:
        self.runs, self.folders = runs, runs.folders
        self._made: dict[object, Export] = {}

    def of(self, run: Run, form: Form, target: str = "") -> Export:
        source, own = confine.model(self.folders, "run", run.id), run.folder.path
        if form is None:
            if target:
                raise InputError("The model as it was trained stays in its run's folder. Leave “Folder” blank.")
            lines = [("folder", source), ("files", ", ".join(hub.shareable_files(own)))]
            return Export(own, download.stamp(own), lines, [])
        if run.folder.settings().quantized and any(other.is_busy for other in self.runs.all()):
            raise InputError("Exporting a quantised run needs the device, and a run is using it. Try again afterwards.")
        with self.runs.turns.take("an export"):
            key = run.id, download.stamp(own), form, target
            if (made := self._made.get(key)) is None or made.stamp != download.stamp(made.folder):
                folder = self.folders.writable("Folder", target or self._unused_folder(run, form[1] or form[0]))
                with console.recorded_notices() as notices:
                    result = export(source, folder, form[0], dtype=form[1])
                made = self._made[key] = Export(folder, download.stamp(folder), result.lines(), notices)
            return made

    def _unused_folder(self, run: Run, ending: str) -> str:
        names = (f"exports/{run.folder.path.name}-{ending}{f'-{n}' if n > 1 else ''}" for n in count(1))
        return next(name for name in names if not (self.folders.workspace / name).exists())
