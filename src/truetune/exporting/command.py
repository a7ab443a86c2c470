"""`truetune export`: check the request, write the new folder whole or not at all, and push it if asked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import console, files, storage, urls
from truetune.config.paths import refuse_other_urls, refuse_urls
from truetune.errors import InputError, RunError, require
from truetune.exporting import hub
from truetune.exporting.formats import FORMATS
from truetune.exporting.formats.gguf import GGUF
from truetune.exporting.formats.merged import MERGED
from truetune.exporting.target import check_unused, new_folder
from truetune.exporting.writer import ExportOptions, Format, Writer
from truetune.notices import notice, recorded_notices
from truetune.reporting.card import card_text
from truetune.runs.folder import RunFolder, is_checkpoint, run_behind, step_behind
from truetune.runs.opening import open_model

if TYPE_CHECKING:
    from truetune.exporting.drift import Drift
    from truetune.model.spec import ModelSpec


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote or pushed.

    Attributes:
        path: The folder of the files.
        files: Their names in it.
        dtype: The number type or the scheme of the weights. None where nothing was written.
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
    _figures: dict[str, str] = field(default_factory=dict, repr=False)

    def lines(self) -> list[tuple[str, str]]:
        """Return the table that the command prints, as labels and values."""
        size = sum((self.path / name).stat().st_size for name in self.files)
        rows = {
            "folder": self.path,
            "files": ", ".join(self.files),
            "size": f"{size / 2**20:,.1f} MiB",
            "weights": self.dtype,
            **self._figures,
            "drift": self.drift,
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
    quantize: str | None = None,
    dequantize: bool | None = None,
    calibration_data: str | Path | None = None,
    calibration_tokens: int | None = None,
    device: str | None = None,
    converter: str | Path | None = None,
    llama_cpp: str | Path | None = None,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool = True,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write a run as a plain or a quantised model or as GGUF, and score it; or push it to the Hub.

    Args:
        run_dir: A finished run, a checkpoint, a model's or an adapter's folder, or a Hub id.
        to: A new or empty folder. Without it, `push_to_hub` pushes `run_dir` as it is.
        format: "merged" for safetensors, "gguf", or "gguf_adapter" for an adapter alone.
        model: Where the run's base is now, if it has moved.
        dtype: "fp32", "bf16" or "fp16"; for GGUF, one of llama.cpp's, such as "q8_0" or "q4_k_m". By default, the
            stored type, or "f16".
        quantize: "w4a16", "w8a8", "fp8" or "nvfp4" writes compressed-tensors, for vLLM and transformers. `dtype` is
            then that of the embeddings and norms. By default the run's `qat`, which "none" turns off.
        dequantize: Whether a QLoRA adapter is merged into the quantised values that it was trained on, or into the
            original weights. By default, whichever keeps more of the run's gain.
        calibration_data: Rows to calibrate a quantised export on, in place of the run's training rows.
        calibration_tokens: How many of their tokens to use. With 0, each weight is rounded by itself.
        device: Where to calibrate: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one.
        converter: llama.cpp's folder, to use its own GGUF converter.
        llama_cpp: The folder of llama.cpp's programs, which make the GGUF types below 8 bits. By default, PATH.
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
        >>> result = truetune.export("runs/router", to="router", quantize="w4a16")
        >>> result.gain_kept, result.drift.kl
    """
    refuse_other_urls(run_dir=run_dir, to=to, model=model)
    refuse_urls(converter=converter, llama_cpp=llama_cpp)
    options = ExportOptions(
        dtype=dtype,
        quantize=quantize,
        dequantize=dequantize,
        calibration_data=calibration_data,
        calibration_tokens=calibration_tokens,
        device=device,
        converter=converter,
        llama_cpp=llama_cpp,
    )
    chosen = _checked_format(format, options)
    options = chosen.with_dtype(options)
    source = Path(storage.fetch(run_dir)).expanduser()
    is_as_it_lies = chosen is MERGED and options == ExportOptions() and not model and not is_checkpoint(source)
    if not to and not (push_to_hub and is_as_it_lies):
        raise InputError("The export has no folder.", remedy="`to` is missing: name a new one.")
    repository = _repository(source, push_to_hub, hub_model_id)

    with console.quiet_libraries(), recorded_notices():
        if to:
            target = Path(urls.as_local(to)).expanduser()
            check_unused(target)
            spec = _open(source, model, trust_remote_code)
            writer = _writer(spec, chosen, options)
            if repository:
                hub.open_repository(repository, hub_private_repo)  # before the long part
            result = _write(writer, target, repository)
        else:
            result = ExportResult(source, tuple(hub.model_files(source)))
            hub.open_repository(str(repository), hub_private_repo)
        if repository:
            return replace(result, url=hub.push(result.path, repository, hub_private_repo))
        return result


def _checked_format(name: str, options: ExportOptions) -> Format:
    """Return the format of this name. An option that only other formats read is refused."""
    chosen = FORMATS.get(str(name).lower())
    if chosen is None:
        raise InputError(f"format must be {' or '.join(FORMATS)}; got {name!r}.", settings=["format"])
    for option in ("dtype", "quantize"):
        value = str(getattr(options, option)).lower()
        if value in GGUF.dtypes and value.startswith(("q", "iq")) and (option, chosen) != ("dtype", GGUF):
            text = f"{value} is a type of a whole model's GGUF."
            raise InputError(text, remedy=f"Set `format=gguf` and `dtype={value}`.", settings=[option])
    for other in FORMATS.values():
        for option in other.takes:
            if option not in chosen.takes and getattr(options, option) is not None:
                text = f"{option} has no effect without format {other.name}."
                raise InputError(text, remedy=f"Set `format={other.name}`, or leave it out.", settings=[option])
    tokens = options.calibration_tokens
    if tokens is not None and (not isinstance(tokens, int) or tokens < 0):
        text = f"calibration_tokens must be a whole number, 0 or more; got {tokens!r}."
        raise InputError(text, settings=["calibration_tokens"])
    return chosen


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
    folder = Path(storage.fetch(moved_base)).expanduser()
    spec = open_model(source, trust_remote_code, str(folder.absolute() if folder.exists() else moved_base))
    if not spec.adapter and not is_checkpoint(source):
        text = f"model has no effect: {source} holds a whole model, which needs no base."
        notice("setting_ignored", text, settings=["model"])
    return spec


def _writer(spec: "ModelSpec", chosen: Format, options: ExportOptions) -> Writer:
    """Make the format's writer, which refuses a model that it cannot hold before any weights are read."""
    if chosen.extra:
        require(*chosen.extra, f"An export as {chosen.name}")
    return chosen.writer(spec, options)


def _write(writer: Writer, target: Path, repository: str | None) -> ExportResult:
    from truetune.exporting.forms import write_best
    from truetune.exporting.measuring import check_template
    from truetune.model.weights.tensor_files import LoadsDifferently

    spec = writer.spec
    check_template(spec)
    run = run_behind(spec.name)
    with new_folder(target) as folder:
        try:
            measured = write_best(writer, folder)
        except LoadsDifferently as error:
            raise RunError(f"The export would not load as the trained model: {error}. The run is unchanged.") from None
        if run and run.exists():
            card = card_text(
                run, folder, repository, step_behind(spec.name), {"weights": measured.dtype, **measured.figures}
            )
            (folder / "README.md").write_text(card, encoding="utf-8")
    names = tuple(files.names_in(target))
    return ExportResult(target, names, measured.dtype, measured.drift, None, measured.gain_kept, measured.figures)
