"""The one writer of models: for results, exports, checkpoints as models, loaded objects and weight syncs.

It holds one tensor at a time, which it fetches from a device or computes as it goes. A whole model is written as its
base with the changes made in it.
"""

import copy
import errno
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from truetune import files, urls
from truetune.errors import InputError, first_line
from truetune.model.files import ModelFiles
from truetune.model.saved_spec import write_spec
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import add_to_model_config, set_stop_tokens, stop_token_ids
from truetune.model.vocabulary import token_tables
from truetune.model.weights.checksums import TensorChecksums, write_checksums
from truetune.model.weights.downloads import local_folder, weight_files
from truetune.model.weights.reader import StoredModel
from truetune.model.weights.tensor_files import LoadsDifferently, open_tensors, write_shards, write_tensors
from truetune.model.writing import configs
from truetune.model.writing.layout import Layout, main_dtype
from truetune.model.writing.team import ALONE, Team
from truetune.model.writing.tokenizer_files import TOKENIZER_FILES, write_tokenizer
from truetune.model.writing.verification import verify_adapter, verify_model
from truetune.notices import notice

if TYPE_CHECKING:
    from peft import PeftModel

FileChecksums = dict[str, TensorChecksums]
_ADAPTER_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class Packing:
    """Weights that are stored in few bits.

    Attributes:
        tensors: For the key of each such weight, the tensors that take its place, by their keys.
        config: The `quantization_config` that describes them.
        dtype: The type that the model must be loaded in, if that is not the type of its other weights.
    """

    tensors: Mapping[str, Mapping[str, Tensor]]
    config: configs.ConfigValues
    dtype: torch.dtype | None = None

    def applied(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a model's tensors with the packed ones in their places."""
        found: dict[str, Tensor] = {}
        for key, tensor in tensors.items():
            found |= self.tensors.get(key, {key: tensor})
        return found


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """How a model is written.

    Attributes:
        changed: The weights that differ from the base's. The others are compared with it, and keep its bytes.
        dtype: The number type of changed weights. By default, the one that they have.
        cast_unchanged: Whether the other weights take `dtype` too.
        may_lack_base: Write what the model itself holds if the base's files are gone, so that training is never lost.
        base_name: What an adapter calls its base, if not what the spec does.
        packing: How some weights are stored, whose values the model has.
        team: The ranks that share a whole model's files. All but the first call `write_share`, or `write_weights`.
    """

    changed: Collection[str] = ()
    dtype: torch.dtype | None = None
    cast_unchanged: bool = False
    may_lack_base: bool = False
    base_name: str | None = None
    packing: Packing | None = None
    team: Team = ALONE


def write_model(
    folder: Path, model: "PreTrainedModel | PeftModel", spec: ModelSpec, options: WriteOptions
) -> StoredModel | None:
    """Fill an empty folder with a model or an adapter, its tokenizer, its spec and their checksums.

    The files are then loaded afresh and compared. The model's configs are given the spec's stop tokens.

    Returns:
        A whole model as it loads from the folder, or None for an adapter.

    Raises:
        LoadsDifferently: The files, which are all left in the folder, do not give this model.
    """
    is_adapter = not isinstance(model, PreTrainedModel)
    plain = model.get_base_model() if is_adapter else model
    tokenizer = spec.tokenizer_to_save()
    _settle_stop_tokens(plain, spec, tokenizer)
    stored = None
    try:
        if is_adapter:
            checksums = write_weights(folder, model, spec, options)
            verify_adapter(folder, model, spec)
        else:
            checksums, stored = _write_whole_and_verify(folder, model, spec, options)
    except LoadsDifferently:
        _write_prompting(folder, plain, spec, tokenizer)
        raise
    _write_prompting(folder, plain, spec, tokenizer)
    write_spec(folder, spec.saved(whole=not is_adapter))
    write_checksums(folder, checksums)
    return stored


def write_share(folder: Path, model: PreTrainedModel, spec: ModelSpec, options: WriteOptions) -> None:
    """Write and check this member's files of a whole model, while the team's first member is in `write_model`."""
    _write_whole_and_verify(folder, model, spec, options)


def write_weights(
    folder: Path, model: "PreTrainedModel | PeftModel", spec: ModelSpec, options: WriteOptions
) -> FileChecksums:
    """Write the weights and their config alone, unchecked. That is all that a server needs to take them up."""
    if not isinstance(model, PreTrainedModel):
        whole_tables = _needs_whole_tables(model.get_base_model(), spec)
        return write_adapter(folder, model, options.base_name or spec.base, whole_tables=whole_tables)
    if spec.from_scratch:
        return write_whole(folder, model, weights_of(model), options.team)
    return _write_on_base(folder, model, spec, options)


def write_whole(
    folder: Path, model: PreTrainedModel, weights: Mapping[str, Tensor], team: Team = ALONE
) -> FileChecksums:
    """Write a model that has no base, in the layout that transformers gives its kind. `model` gives the names."""

    def write() -> FileChecksums:
        tensors = Layout.of_new_model(model, weights).tensors(weights, changed=weights.keys())
        checksums = write_shards(folder, tensors, team.share)
        if team.member == 0:
            configs.write_new_config(folder, model, main_dtype(weights))
        return checksums

    return dict(ChainMap(*team.together(write)))


def write_adapter(
    folder: Path, model: "PeftModel", base_name: str, adapter_name: str = "default", whole_tables: bool | str = "auto"
) -> FileChecksums:
    """Write an adapter as peft loads it. `whole_tables` says whether the embedding and the head go with it."""
    from peft import get_peft_model_state_dict  # peft is slow to import

    from truetune.model.lora.text_model_names import make_portable, with_head_names, with_short_names

    base = model.get_base_model()
    own = model.peft_config[adapter_name]
    config = copy.deepcopy(own)
    make_portable(config, base)
    model.peft_config[adapter_name] = config
    try:
        tensors = get_peft_model_state_dict(model, dict(model.state_dict()), adapter_name, False, whole_tables)
    finally:
        model.peft_config[adapter_name] = own
    checksums = write_tensors(folder / _ADAPTER_FILE, with_head_names(with_short_names(tensors, base), base))
    config.base_model_name_or_path = urls.as_url(base_name)
    config.inference_mode = True
    if config.task_type is None:  # then peft's auto classes find the base's class by its name
        config.auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(str(folder))
    return {_ADAPTER_FILE: checksums}


def weights_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return a model's weights and buffers by name. Tied ones are the same object."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _write_whole_and_verify(
    folder: Path, model: PreTrainedModel, spec: ModelSpec, options: WriteOptions
) -> tuple[FileChecksums, StoredModel]:
    team = options.team
    loaded = []

    def verify() -> None:
        loaded.append(verify_model(folder, model, weights_of(model), spec.trust_remote_code, options.dtype, team))

    try:
        checksums = write_weights(folder, model, spec, options)
        team.together(verify)
        return checksums, loaded[0]
    except Exception as error:  # whatever has become of the base
        disk_is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if disk_is_full or spec.from_scratch or not options.may_lack_base:
            raise
        notice("base_not_followed", f"The result has only what the loaded model holds of its base: {first_line(error)}")
    if team.member == 0:
        files.empty(folder)
    team.together(lambda: None)  # the others wait for that
    return _write_whole_and_verify(folder, model, replace(spec, from_scratch=True), options)


def _write_on_base(folder: Path, model: PreTrainedModel, spec: ModelSpec, options: WriteOptions) -> FileChecksums:
    team = options.team
    weights = weights_of(model)
    base = cache(lambda: _open_base(model, spec))  # inside `together`, since it can fail on one machine alone
    compared = team.together(lambda: base().layout.same_as_base(weights, options.changed, team))

    def write() -> FileChecksums:
        same = set().union(*compared)
        tensors = base().layout.tensors(weights, options.changed, options.dtype, options.cast_unchanged, same)
        packing = options.packing or Packing({}, {})
        checksums = write_shards(folder, packing.applied(tensors), team.share)
        if team.member == 0:
            base().config.write_for(folder, model, packing.dtype or options.dtype or model.dtype, packing.config)
            configs.copy_other_files(base().folder, folder, spec.base)
        return checksums

    return dict(ChainMap(*team.together(write)))


class _Base(NamedTuple):
    folder: Path
    config: configs.BaseConfig
    layout: Layout


def _open_base(model: PreTrainedModel, spec: ModelSpec) -> _Base:
    stored = open_tensors(weight_files(spec.base, spec.revision, download=False))  # as they were loaded
    folder = local_folder(spec.base, spec.revision)
    if folder is None or not stored:
        raise InputError(f"The files of {spec.base} are gone.")
    config = configs.BaseConfig.read(folder, spec)
    layout = Layout(model, stored, config.stored.get("quantization_config"))
    if not config.has_the_layers_of(model.config):
        layout.leave_out_unused("the run changed the number of layers")
    return _Base(folder, config, layout)


def _write_prompting(folder: Path, model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the generation config, the processor and the tokenizer. config.json, which has a say in those, is there."""
    if spec.from_scratch:
        origin = None
    else:
        origin = spec.file("generation_config.json")
    configs.write_generation_config(folder, model.generation_config, origin)
    configs.write_processor(folder, spec)
    write_tokenizer(folder, tokenizer, _tokenizer_folder(spec, spec.tokenizer_source), spec.trust_remote_code)


def _tokenizer_folder(model: ModelFiles, source: str | None) -> Path | None:
    if not source or Path(source).is_file():
        return None
    return local_folder(source, model.revision_of(source), TOKENIZER_FILES)


def _needs_whole_tables(model: PreTrainedModel, spec: ModelSpec) -> bool:
    """Return whether the vocabulary grew by rows that the adapter does not hold in another way."""
    if model.config.get_text_config(decoder=True).vocab_size <= spec.text_config.vocab_size:
        return False
    return not all(
        hasattr(table, "token_adapter") or hasattr(table, "modules_to_save") for table in token_tables(model)
    )


def _settle_stop_tokens(model: PreTrainedModel, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make every config stop at the spec's tokens, of which the first is the one that the model ends a turn with."""
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    known = stop_token_ids(generation, tokenizer)
    stops = stop_token_ids(generation, tokenizer, first=spec.prompting.stop_token_ids)
    if generation.pad_token_id is None:
        if tokenizer.pad_token:
            generation.pad_token_id = tokenizer.pad_token_id
        else:
            generation.pad_token_id = tokenizer.eos_token_id
    set_stop_tokens(generation, stops)
    model.generation_config = generation
    add_to_model_config(model, stops)
    # Some programs read the tokenizer's end token alone. A template that prints it would change with it, though.
    if stops and stops[0] not in known and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
