"""`truetune export`: check the request, write the new folder whole or not at all, and push it if asked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import console, files
from truetune.config.paths import refuse_urls
from truetune.errors import InputError, RunError, require
from truetune.exporting import hub
from truetune.exporting.target import check_unused, new_folder
from truetune.notices import notice, recorded_notices
from truetune.reporting.card import card_text
from truetune.runs.folder import RunFolder, is_checkpoint, run_behind, step_behind
from truetune.runs.opening import open_model

if TYPE_CHECKING:
    from truetune.exporting.drift import Drift
    from truetune.exporting.forms import Writer
    from truetune.model.spec import ModelSpec

DTYPES = {"merged": ("fp32", "bf16", "fp16"), "gguf": ("f16", "q8_0")}
_SPELLINGS = {
    "merged": {"f32": "fp32", "float32": "fp32", "bfloat16": "bf16", "f16": "fp16", "float16": "fp16"},
    "gguf": {"fp16": "f16", "float16": "f16"},
}


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote or pushed.

    Attributes:
        path: The folder of the files.
        files: Their names in it.
        dtype: The number type of the weights. None where nothing was written.
        drift: How far the files' predictions are from those of the model as it was trained.
        url: The Hub repository's address, if it was pushed.
        gain_kept: The share of the run's gain that the files keep, on the run's own rows; 1 is all of it. None where
            the model that the run started from is not at hand.
    """

    path: Path
    files: tuple[str, ...]
    dtype: str | None = None
    drift: "Drift | None" = None
    url: str | None = None
    gain_kept: float | None = None
    _gain_in_words: str | None = field(default=None, repr=False)

    def lines(self) -> list[tuple[str, str]]:
        """Return the table that the command prints, as labels and values."""
        size = sum((self.path / name).stat().st_size for name in self.files)
        rows = {
            "folder": self.path,
            "files": ", ".join(self.files),
            "size": f"{size / 2**20:,.1f} MiB",
            "weights": self.dtype,
            "drift": self.drift,
            "keeps": self._gain_in_words,
            "pushed to": self.url,
        }
        return [(label, str(value)) for label, value in rows.items() if value is not None]


def export(
    run_dir: str | Path,
    to: str | Path | None = None,
    format: str = "merged",
    *,
    model: str | Path | None = None,
    dtype: str | None = None,
    dequantize: bool | None = None,
    converter: str | Path | None = None,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool = True,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write a run as a plain model or as GGUF, or push it to the Hub.

    Args:
        run_dir: A finished run, a checkpoint, a model's or an adapter's folder, or a Hub id.
        to: A new or empty folder. Without it, `push_to_hub` pushes `run_dir` as it is.
        format: "merged" for safetensors, or "gguf".
        model: Where the run's base is now, if it has moved.
        dtype: "fp32", "bf16" or "fp16"; for GGUF, "f16" or "q8_0". By default, the stored type, or "f16".
        dequantize: Whether a QLoRA adapter is merged into the quantised values that it was trained on, or into the
            original weights. By default, whichever keeps more of the run's gain.
        converter: llama.cpp's folder, to use its own GGUF converter.
        push_to_hub: Upload the result.
        hub_model_id: The repository, as owner/name. By default, the run's.
        hub_private_repo: False allows a public repository.
        trust_remote_code: Run code that comes with the model. A run's own setting does not count.

    Returns:
        The files, and how they compare with the trained model.

    Raises:
        InputError: The request or the run's files are wrong. Nothing was written.
        RunError: The files could not be written or pushed. The run is unchanged.

    Examples:
        >>> result = truetune.export("runs/router", to="router", dtype="bf16")
        >>> result.gain_kept, result.drift.kl
    """
    refuse_urls(run_dir=run_dir, to=to, model=model, converter=converter)
    format = str(format).lower()
    dtype = _checked_dtype(format, dtype)
    source = Path(run_dir).expanduser()
    if converter and format != "gguf":
        raise InputError("converter has no effect without format gguf.", remedy="Set `format=gguf`, or leave it out.")
    only_pushes = push_to_hub and format == "merged" and not (dtype or dequantize or model or is_checkpoint(source))
    if not to and not only_pushes:
        raise InputError("The export has no folder.", remedy="`to` is missing: name a new one.")
    repository = _repository(source, push_to_hub, hub_model_id)

    with console.quiet_libraries(), recorded_notices():
        if to:
            target = Path(to).expanduser()
            check_unused(target)
            spec = _open(source, model, trust_remote_code)
            write = _writer(spec, format, converter)
            if repository:
                hub.open_repository(repository, hub_private_repo)  # before the long part
            result = _write(spec, target, write, dtype, dequantize, repository)
        else:
            result = ExportResult(source, tuple(hub.model_files(source)))
            hub.open_repository(str(repository), hub_private_repo)
        if repository:
            return replace(result, url=hub.push(result.path, repository, hub_private_repo))
        return result


def _checked_dtype(format: str, dtype: str | None) -> str | None:
    if format not in DTYPES:
        raise InputError(f"format must be merged or gguf; got {format!r}.", settings=["format"])
    if dtype is None:
        return "f16" if format == "gguf" else None
    spelled = str(dtype).lower()
    name = _SPELLINGS[format].get(spelled, spelled)
    if name not in DTYPES[format]:
        choices = ", ".join(DTYPES[format])
        raise InputError(f"With format {format}, dtype must be one of {choices}; got {dtype!r}.", settings=["dtype"])
    return name


def _repository(source: Path, push_to_hub: bool, hub_model_id: str | None) -> str | None:
    """Return the repository to push to, if there is to be a push."""
    if hub_model_id and not push_to_hub:
        raise InputError(
            "hub_model_id has no effect without push_to_hub.",
            remedy="Set `push_to_hub`, or leave it out.",
            settings=["hub_model_id"],
        )
    if hub_model_id or not push_to_hub:
        return hub_model_id
    run = RunFolder(source)
    of_the_run = run.config().output.hub_model_id if run.exists() else None
    if not of_the_run:
        raise InputError("The push has no repository.", remedy="`hub_model_id` is missing: give it as owner/name.")
    return of_the_run


def _open(source: Path, moved_base: str | Path | None, trust_remote_code: bool) -> "ModelSpec":
    if not moved_base:
        return open_model(source, trust_remote_code)
    folder = Path(moved_base).expanduser()
    spec = open_model(source, trust_remote_code, str(folder.absolute() if folder.exists() else moved_base))
    if not spec.adapter and not is_checkpoint(source):
        text = f"model has no effect: {source} holds a whole model, which needs no base."
        notice("setting_ignored", text, settings=["model"])
    return spec


def _writer(spec: "ModelSpec", format: str, converter: str | Path | None) -> "Writer":
    """Choose the format's writer, and refuse a model that it cannot hold before any weights are read."""
    if format == "merged":
        from truetune.exporting.forms import write_safetensors

        return write_safetensors
    require("gguf", "gguf", "An export as GGUF")
    from truetune.exporting.gguf_file import GgufWriter

    return GgufWriter(spec, converter).write


def _write(
    spec: "ModelSpec", target: Path, write: "Writer", dtype: str | None, dequantize: bool | None, repository: str | None
) -> ExportResult:
    from truetune.exporting.forms import write_best
    from truetune.exporting.measuring import check_template
    from truetune.model.weights.tensor_files import LoadsDifferently

    check_template(spec)
    run = run_behind(spec.name)
    with new_folder(target) as folder:
        try:
            measured = write_best(spec, folder, write, dtype, dequantize)
        except LoadsDifferently as error:
            raise RunError(f"The export would not load as the trained model: {error}. The run is unchanged.") from None
        if run and run.exists():
            card = card_text(run, folder, repository, step_behind(spec.name))
            (folder / "README.md").write_text(card, encoding="utf-8")
    names = tuple(files.names_in(target))
    return ExportResult(target, names, measured.dtype, measured.drift, None, measured.gain_kept, measured.gain)
