"""Whether the settings in hand continue the run that a folder holds."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.model.source import ModelSource, find_file, resolve_source
from truetune.runs.folder import RunFolder
from truetune.runs.setup import RunSetup
from truetune.settings import Settings, to_plain
from truetune.settings.schema import FIELDS

# These name files, which may move. What is in them is covered by the data's fingerprint.
_BY_CONTENT = ("data", "eval_data", "chat_template", "tokenizer")
_PIECES = 256
_LAYOUT = ("device", "nproc", "fsdp", "tensor_parallel_size", "pipeline_parallel_size", "deepspeed", "packing")


def with_earlier_choices(settings: Settings, earlier: Settings) -> Settings:
    """What was chosen for the machine stays as it was, so that a resumed run ends with the same bits."""
    same_layout = all(getattr(settings, name) == getattr(earlier, name) for name in _LAYOUT)
    names = ("precision", "micro_batch_tokens", "gradient_checkpointing") if same_layout else ("precision",)
    kept: dict[str, Any] = {
        name: getattr(earlier, name) for name in (*names, "quantize_experts") if getattr(settings, name) is None
    }
    return replace(settings, **kept)


def check_same_run(setup: RunSetup, folder: RunFolder, trains: bool = True) -> None:
    now, earlier = to_plain(setup.settings), to_plain(folder.settings())
    changed = [name for name in FIELDS if now[name] != earlier[name] and not FIELDS[name].metadata["free"]]
    same_data = setup.data.fingerprint == folder.state().data_fingerprint
    differences = [
        f"{name} was {earlier[name]}, and is now {now[name]}"
        for name in changed
        if not (same_data and name in _BY_CONTENT)
    ]
    if trains and (before := folder.state().loss) != (loss := setup.loss.identity if setup.loss else ""):
        differences.append(f"the loss was {before or 'built in'}, and is now {loss or 'built in'}")
    if not same_data and not differences:
        differences = ["the data's contents, or the tokenizer or template that reads them, have changed"]
    if trains and not differences and folder.state().columns_fingerprint != setup.columns_fingerprint:
        differences = ["the data's per-token columns, which the loss can read, have changed"]
    if (
        not differences
        and folder.state().status != "finished"
        and folder.state().model_fingerprint != model_fingerprint(setup)
    ):
        differences = ["the weights that `model` or `ref_model` names have changed"]
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{folder.path} holds another run, which is left as it is:{listed}\n"
            f"Choose another output_dir, or go on with that run: truetune train {folder.path / 'run.yaml'}"
        )


def model_fingerprint(setup: RunSetup) -> str:
    """A hash of pieces of the weights that the run starts from. A checkpoint holds only what was trained."""
    settings, digest = setup.settings, hashlib.sha256()
    sources = [] if settings.from_scratch else [setup.source]
    if settings.ref_model:
        sources.append(resolve_source(Settings(model=settings.ref_model, trust_remote_code=settings.trust_remote_code)))
    for file in (file for source in sources for file in _weight_files(source) if file):
        with file.open("rb") as weights:
            for piece in range(_PIECES):
                weights.seek(file.stat().st_size * piece // _PIECES)
                digest.update(weights.read(1024))
    return digest.hexdigest()


def _weight_files(source: ModelSource) -> Iterator[Path | None]:
    if source.adapter:
        yield find_file(source.adapter, "adapter_model.safetensors", source.adapter_revision)
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(source.base, name, source.revision):
            yield whole
            return
        if index := find_file(source.base, f"{name}.index.json", source.revision):
            yield find_file(source.base, min(json.loads(index.read_bytes())["weight_map"].values()), source.revision)
            return
