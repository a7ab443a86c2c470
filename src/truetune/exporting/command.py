"""`truetune export`: check the request, write the new folder whole or not at all, and push it if asked."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from truetune import console
from truetune.errors import InputError, RunError, require
from truetune.exporting import hub
from truetune.exporting.target import check_unused, new_folder
from truetune.reporting.card import card_text
from truetune.runs.folder import RunFolder, is_checkpoint
from truetune.runs.opening import open_model

if TYPE_CHECKING:
    from truetune.exporting.drift import Drift
    from truetune.model.spec import ModelSpec

DTYPES = {"merged": ("fp32", "bf16", "fp16"), "gguf": ("f16", "q8_0")}
_SPELLINGS = {
    "merged": {"f32": "fp32", "float32": "fp32", "bfloat16": "bf16", "f16": "fp16", "float16": "fp16"},
    "gguf": {"fp16": "f16", "float16": "f16"},
}
_NOTABLE_KL = 0.01


@dataclass(frozen=True)
class ExportResult:
    path: Path
    files: tuple[str, ...]
    dtype: str | None = None
    drift: "Drift | None" = None
    url: str | None = None

    def lines(self) -> list[tuple[str, str]]:
        size = sum((self.path / name).stat().st_size for name in self.files)
        rows = {"folder": self.path, "files": ", ".join(self.files), "size": f"{size / 2**20:,.1f} MiB"}
        rows |= {"weights": self.dtype, "drift": self.drift, "pushed to": self.url}
        return [(label, str(value)) for label, value in rows.items() if value is not None]


def export(
    run_dir: str | Path,
    to: str | Path | None = None,
    format: str = "merged",
    *,
    model: str | Path | None = None,
    dtype: str | None = None,
    dequantize: bool = False,
    converter: str | Path | None = None,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
    hub_private_repo: bool = True,
    trust_remote_code: bool = False,
) -> ExportResult:
    """Write a run as a plain model or as GGUF in the folder `to`. Without `to`, push the run as it is.

    `model` is where the run's base is now, if it has moved.
    """
    format = str(format).lower()
    dtype = _checked_dtype(format, dtype)
    if hub_model_id and not push_to_hub:
        raise InputError("hub_model_id has no effect without push_to_hub. Set push_to_hub, or leave hub_model_id out.")
    if converter and format != "gguf":
        raise InputError("converter has no effect without --format gguf.")
    if not to and (not push_to_hub or format != "merged" or dtype or dequantize or model):
        raise InputError("--to is missing. Name a new folder for the exported model.")
    source = Path(run_dir).expanduser()
    if not to and is_checkpoint(source):
        raise InputError("--to is missing. A checkpoint is exported to a new folder, and pushed from there.")
    if push_to_hub and not hub_model_id:
        hub_model_id = RunFolder(source).settings().hub_model_id if RunFolder(source).exists() else None
        if not hub_model_id:
            raise InputError("--hub_model_id is missing. Name the Hub repository, as owner/name.")
    with console.quiet_libraries():
        if to:
            check_unused(target := Path(to).expanduser())
            moved = Path(model).expanduser() if model else None
            spec = open_model(
                source, trust_remote_code, str(moved.absolute() if moved.exists() else model) if moved else None
            )
            if model and not spec.adapter and not is_checkpoint(source):
                console.notice(f"model has no effect: {source} holds a whole model, which needs no base.")
        else:
            result = ExportResult(source, tuple(hub.model_files(source)))
        if hub_model_id:
            hub.open_repository(hub_model_id, hub_private_repo)
        if to:
            result = _write(spec, target, format, dtype, dequantize, converter, hub_model_id)
        if hub_model_id:
            result = replace(result, url=hub.push(result.path, hub_model_id, hub_private_repo))
    return result


def _write(
    spec: "ModelSpec",
    target: Path,
    format: str,
    dtype: str | None,
    dequantize: bool,
    converter: str | Path | None,
    hub_model_id: str | None,
) -> ExportResult:
    from truetune.exporting import drift, merge
    from truetune.model.verification import LoadsDifferently

    tokenizer = spec.tokenizer_to_save()
    config = spec.config
    run = RunFolder(spec.name)
    if format == "gguf":
        require("gguf", "gguf", "--format gguf")
        from truetune.exporting.gguf_file import choose_writer

        write_gguf = choose_writer(config, tokenizer, converter, spec.is_chat)
    with new_folder(target) as folder:
        console.say(f"{'Merging' if spec.adapter else 'Loading'} {spec.name}")
        probes = drift.probe_sequences(tokenizer, config, run.samples())
        merged = merge.merge(spec, tokenizer, probes, dequantize)
        try:
            if format == "gguf":
                measured = write_gguf(merged, tokenizer, folder, dtype := dtype or "f16")
            else:
                measured, dtype = (
                    merge.save_safetensors(merged, tokenizer, folder, dtype),
                    dtype or merged.default_dtype(),
                )
        except LoadsDifferently as error:
            raise RunError(f"The export would not load as the trained model: {error}. The run is unchanged.") from None
        if run.exists():
            (folder / "README.md").write_text(card_text(run, folder, hub_model_id), encoding="utf-8")
    if merge.quantized_by_run(spec) and not dequantize:
        console.notice(
            "The adapter was trained on quantised weights and is merged into the original ones, which accounts for "
            "the drift. --dequantize merges it into the very values that it was trained on."
        )
    elif not measured.kl < _NOTABLE_KL:
        console.notice(f"Rounding to {dtype} has changed the model noticeably. A wider --dtype keeps more of it.")
    names = sorted(path.relative_to(target).as_posix() for path in target.rglob("*") if path.is_file())
    return ExportResult(target, tuple(names), dtype, measured)


def _checked_dtype(format: str, dtype: str | None) -> str | None:
    if format not in DTYPES:
        raise InputError(f"format must be merged or gguf; got {format!r}.")
    if dtype is None:
        return None
    if (name := _SPELLINGS[format].get(str(dtype).lower(), str(dtype).lower())) not in DTYPES[format]:
        raise InputError(f"With format {format}, dtype must be one of {', '.join(DTYPES[format])}; got {dtype!r}.")
    return name
