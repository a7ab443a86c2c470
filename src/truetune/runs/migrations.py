"""Every upgrade of a stored format. The code that reads a file knows its newest version alone, and calls this module.

| file | version | what changed |
|---|---|---|
| `state.json` | 2 | `last_step`; fingerprints.json took the place of `model_fingerprint` |
| `state.json` | 3 | notices and the error are records |
| a checkpoint | 3 | checksums; the step source's state; rsLoRA's scale on fused experts |
| a checkpoint | 4 | safetensors and an index in JSON, in place of torch.distributed.checkpoint's pickles |
| a result | | truetune_checksums.json, model_spec.json and probe.jsonl; one that lacks them is used unchecked |
| a frozen model's values | 2 | one format in `reference/` and `teacher/`, for `reference.logprobs` and a file a step |

torch is imported only by the functions that need it, since a run's state is read by commands that start at once.
"""

import hashlib
import io
import math
import pickle
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from truetune import files
from truetune.config import RunConfig
from truetune.config.sources import Source
from truetune.errors import check_version, first_line
from truetune.model.saved_spec import Quantization, SavedSpec
from truetune.notices import Notice, notice
from truetune.objectives import objective_class

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, nn

    from truetune.core.step import StepBatch
    from truetune.distributed.engines.checkpoint import StateReader, StoredState

    Rows = NDArray[np.float32]

# state.json


def upgrade_state(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a state.json in the newest form."""
    values = {"trained_in_format": values["format_version"]} | values
    if values["status"] == "finished" and values.get("last_step") is None:
        values["last_step"] = values["total_steps"]  # unless it stopped early, which version 1 did not record
    if values["format_version"] < 3:
        values["notices"] = [Notice("stored", text).to_json() for text in values["notices"]]
        if values["error"] is not None:
            values["error"] = Notice("error", values["error"]).to_json()
    return values


def knows_its_last_step(state_version: int, config: RunConfig) -> bool:
    """Return whether a finished run's `last_step` is a fact, and not the guess of `upgrade_state`."""
    return state_version >= 2 or not config.evaluation.early_stopping_patience


# run.yaml

_UNUSED_REASONING = re.compile(r"not used:[^)]*\breasoning(_content)?\b", re.IGNORECASE)
_UNUSED_LABEL = re.compile(r"text \([^)]*not used:", re.IGNORECASE)  # a long list of columns may not show it


def upgrade_config(config: RunConfig, state_version: int | None, summary: Mapping[str, str]) -> RunConfig:
    """Add to a run's settings what its release did with no setting for it. A run with no state has no version."""
    if config.adapter.quantized:
        config = config.with_defaults(quantize_experts=False)
    if state_version == 1 and _UNUSED_REASONING.search(summary.get("shape", "")):
        config = _without_reasoning(config)
    return config


def keep_reasoning_unread(config: RunConfig, earlier: RunConfig) -> RunConfig:
    """Resume without the `reasoning` column if the run began so, as the first release never read it."""
    began_without = (earlier.data.columns or {}).get("reasoning") == ""
    if not began_without or "reasoning" in (config.data.columns or {}):
        return config
    notice(
        "reasoning_unread",
        "This run began without its data's `reasoning` column, and goes on so, as if columns held reasoning=.",
        settings=["columns"],
    )
    return _without_reasoning(config)


def keep_labels_unread(config: RunConfig, earlier: RunConfig, summary: Mapping[str, str]) -> RunConfig:
    """Resume on the text alone if the run began so, as releases before `classify` read rows with a `label`."""
    if config.data.columns == {"label": ""} and earlier.data.columns is None:  # TRL's dataset_text_field now hides it
        config = config.updated(columns=None)
    if config.objective.objective or not _UNUSED_LABEL.match(summary.get("shape", "")):
        return config
    return config.updated(objective=earlier.objective.objective)


def _without_reasoning(config: RunConfig) -> RunConfig:
    """Hide the `reasoning` column, wherever the settings do not name one."""
    hidden = {"reasoning": ""}

    def hide(source: Source) -> Source:
        if source.columns is None:
            return source
        return replace(source, columns=hidden | source.columns)

    return config.updated(
        columns=hidden | (config.data.columns or {}),
        data=tuple(map(hide, config.data.data)),
        eval_data=tuple(map(hide, config.data.eval_data)),
    )


def why_read_otherwise(state_version: int) -> str | None:
    """The likely reason that a run's unchanged data gives other tokens today, if its release is known to have one."""
    if state_version != 1:
        return None
    return (
        "Version 0.1.0 began that run, and the likely cause is that it misread some rows, such as answers marked as "
        "context, tool calls in a row or rendered chats."
    )


# model_spec.json


def spec_of_run(config: RunConfig, system_prompts: set[str | None]) -> SavedSpec:
    """Work out the file for a result that has none, from its run's settings and its sources' system prompts."""
    is_chat = not objective_class(config.objective.objective).continues_text
    has_one_prompt = is_chat and len(system_prompts) == 1
    return SavedSpec(
        system_prompt=next(iter(system_prompts)) if has_one_prompt else None,
        template_variables=config.data.chat_template_kwargs or {},
        is_chat=is_chat,
        precision=config.training.precision,
        quantization=Quantization.of(config.adapter),
        config_changes=config.model.model_config or {},
    )


# The base model's fingerprint

_SAMPLED_PIECES = 256


def sampled_fingerprint(weight_files: Iterable[Path]) -> str:
    """Compute `model_fingerprint` of state.json 1: a hash of pieces of each model's first weight file."""
    digest = hashlib.sha256()
    for file in weight_files:
        size = file.stat().st_size
        with file.open("rb") as weights:
            for piece in range(_SAMPLED_PIECES):
                weights.seek(size * piece // _SAMPLED_PIECES)
                digest.update(weights.read(1024))
    return digest.hexdigest()


# A frozen model's values


def frozen_values(
    folder: Path, origin: str, steps: Iterable["StepBatch"], resuming: bool
) -> Iterator[tuple[Path, str, dict[int, "Rows"]]]:
    """Read what version 1 stored in place of `folder`: each file, a set's name, and the rows of each of its examples.

    Whatever is damaged, or of another origin, is left out. A reference's file names no origin, so it holds only for a
    run that resumes.
    """
    if folder.name == "reference" and resuming:
        yield from _reference_values(folder.with_name("reference.logprobs"))
    if folder.name != "teacher":
        return
    for step in steps:
        file = folder / f"{step.name}-{step.indices[0]}.safetensors"
        metadata, arrays = _read_arrays(file)
        names = [str(index) for index in step.indices]  # the checksum is in this order
        if metadata.get("origin") != origin or arrays.keys() != set(names):
            continue
        if metadata.get("crc32") == array_checksum(arrays[name] for name in names):
            yield file, step.name, {int(name): rows for name, rows in arrays.items()}


def array_checksum(arrays: Iterable["NDArray[Any]"]) -> str:
    """Return the CRC-32 that a file of values carries, in every version."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return str(checksum)


def frozen_example(file: Path, set_name: str, index: int) -> "Rows":
    """Read one example's rows from a file that `frozen_values` gave."""
    with safe_open(file, "np") as stored:
        if file.suffix == ".logprobs":
            return stored.get_slice(set_name)[index : index + 1]
        return stored.get_tensor(str(index))


def _reference_values(file: Path) -> Iterator[tuple[Path, str, dict[int, "Rows"]]]:
    """Each set has a table with a row for each example, which is NaN where it was not computed."""
    metadata, tables = _read_arrays(file)
    checksum = array_checksum(tables[name] for name in sorted(tables))
    if metadata.get("crc32", checksum) != checksum:  # the first release wrote none
        notice("frozen_values_damaged", f"{file} does not match its checksum, so its values are computed again.")
        return
    for name, table in tables.items():
        known = {index: table[index : index + 1] for index, row in enumerate(table) if not math.isnan(row.sum())}
        if known:
            yield file, name, known


def _read_arrays(file: Path) -> tuple[dict[str, str], dict[str, "Rows"]]:
    """A file that is missing or unreadable holds nothing."""
    try:
        with safe_open(file, "np") as stored:
            metadata = stored.metadata() or {}
            check_version(str(file), int(metadata["format_version"]), 1)
            return metadata, {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (FileNotFoundError, SafetensorError, KeyError):
        return {}, {}


# Checkpoints


def has_checksums(checkpoint_version: int) -> bool:
    """Return whether checkpoints of this version were written with checksums."""
    return checkpoint_version >= 3


def checkpoint_model_is_whole(model: Path) -> bool:
    """Check a checkpoint's model that an earlier release wrote, by the list beside it. The first wrote no list."""
    record = model.with_name("model.checksums")
    if not record.exists():
        return True
    found = "".join(f"{files.checksum(file)} {file.name}\n" for file in sorted(model.glob("*.safetensors")))
    return record.read_bytes() == found.encode()


def state_reader(checkpoint: Path, checkpoint_version: int) -> "StateReader":
    """Return the function that lists the tensors of a checkpoint."""
    from truetune.distributed.engines.checkpoint import read_state

    if checkpoint_version < 4 and (checkpoint / _PICKLED_INDEX).exists():
        return _read_pickled_state
    return read_state


def upgrade_weights(model: "nn.Module", checkpoint_version: int) -> None:
    """Version 1 gave rsLoRA on the experts' fused matrix √2 times its scale. That factor moves into B."""
    if checkpoint_version != 1 or not hasattr(model, "peft_config"):
        return
    from truetune.model.lora.saved import lora_layers  # peft is slow to import
    from truetune.model.lora.targets import FUSED

    for _, layer in lora_layers(model):
        if getattr(layer, "parameter_name", "") == FUSED and layer.use_rslora["default"]:
            layer.lora_B["default"].weight.detach().mul_(2**0.5)
            text = "The experts' adapters are rescaled for rsLoRA's corrected scale, to the same outputs."
            notice("rslora_rescaled", text)


_PICKLED_INDEX = ".metadata"
# All that the index of a released checkpoint names, besides torch's number types.
_PICKLED_NAMES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


class _Inert:
    """Stands in for each class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """Reads the data of a pickle. Nothing that the pickle names is imported or called, allowed or not."""

    def find_class(self, module: str, name: str) -> Any:
        from truetune.distributed.engines.checkpoint import dtype_named

        if name in _PICKLED_NAMES.get(module, ()):
            return type(name, (_Inert,), {})
        if module == "torch":
            return dtype_named(name)
        raise ValueError(f"it names {module}.{name}, which no checkpoint of truetune does. Nothing in it was run")


def _read_pickled_state(folder: Path) -> "StoredState":
    """List the tensors of a checkpoint in torch.distributed.checkpoint's format."""
    from truetune.distributed.engines.checkpoint import StoredBlock, StoredTensor, UnreadableState

    def position(size: _Inert) -> tuple[int, ...]:
        return tuple(map(int, size.arguments[0]))

    try:
        index = _InertUnpickler(io.BytesIO((folder / _PICKLED_INDEX).read_bytes())).load().state
        places = {
            (block.state["fqn"], position(block.state["offset"])): place.state
            for block, place in index["storage_data"].items()
        }
        state = {}
        for key, tensor in index["state_dict_metadata"].items():
            blocks = []
            for chunk in tensor.state["chunks"]:
                corner = position(chunk.state["offsets"])
                place = places[key, corner]
                file = folder / Path(place["relative_path"]).name
                read = partial(_read_pickled_block, file, int(place["offset"]), int(place["length"]))
                blocks.append(StoredBlock(corner, position(chunk.state["sizes"]), read))
            state[key] = StoredTensor(position(tensor.state["size"]), tensor.state["properties"].state[0], blocks)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UnreadableState(f"{_PICKLED_INDEX} cannot be used: {first_line(error)}") from None
    return state


def _read_pickled_block(file: Path, offset: int, length: int) -> "Tensor":
    import torch

    from truetune.distributed.engines.checkpoint import UnreadableState

    with file.open("rb") as stream:
        stream.seek(offset)
        content = stream.read(min(length, file.stat().st_size))
    try:
        block = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)  # torch's own allow-list
    except Exception:  # its message advises turning that list off
        block = None
    if not isinstance(block, torch.Tensor):
        raise UnreadableState(f"{file.name} holds something other than tensors. Nothing in it was run")
    return block
