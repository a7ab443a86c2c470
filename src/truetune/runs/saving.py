"""The trained model, saved as a folder that `from_pretrained` loads, and checked by loading it."""

import copy
import errno
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import accelerate.utils.other
import torch
from torch import Tensor
from transformers import GenerationConfig

from truetune import console, files
from truetune.compat import unless_imported
from truetune.data.images.processor import processor_of
from truetune.distributed.engines.engine import Engine
from truetune.errors import InputError, RunError, first_line
from truetune.model.files import find_file
from truetune.model.saved_spec import write_spec
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import add_to_model_config, set_stop_tokens, stop_token_ids
from truetune.model.verification import LoadsDifferently, verify_adapter, verify_model
from truetune.model.weights import fingerprints
from truetune.model.weights.downloads import local_folder
from truetune.model.weights.folder import TOKENIZER_FILES, write_generation_config, write_json, write_model
from truetune.runs.checkpoints import not_finite
from truetune.runs.folder import RunFolder
from truetune.runs.models.inheritance import as_trained
from truetune.runs.models.saved_tokenizer import tokenizer_files, write_tokenizer
from truetune.runs.setup import ModelSetup

_LAST = ("config.json", "adapter_config.json")  # with these in place, the folder looks like a model
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_SAVED_BEFORE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.(jinja|json)|additional_chat_templates"
    r"|(added_tokens|special_tokens_map|tokenizer)\.json"
)
_UNVERIFIED = "unverified"


def save_result(setup: ModelSetup, engine: Engine, folder: Path, turn_ends: Sequence[int] = ()) -> None:
    """Every rank calls this. The main one writes."""
    other = _LAST[not hasattr(engine.scorer.model, "peft_config")]
    if (folder / other).exists():
        raise InputError(f"{folder} holds {other}, so it would not load as this model. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    model = engine.whole_model(folder)
    if not engine.world.is_main:
        return
    if fault := not_finite((name, value) for name, value in model.named_parameters() if value.requires_grad):
        raise RunError(fault)
    partial = folder / f"{files.PARTIAL_PREFIX}result"
    try:
        files.remove(partial)
        partial.mkdir()
        with torch.random.fork_rng([]):  # peft draws initial values as it loads
            _write(setup, model, partial, list(setup.stop_token_ids or turn_ends), RunFolder(folder).exists())
        files.flush_to_disk(partial)
        _move_into(folder, partial)
    except LoadsDifferently as error:
        files.remove(folder / _UNVERIFIED)
        partial.rename(folder / _UNVERIFIED)
        raise RunError(
            f"The saved result does not load as the model that was trained: {error}. "
            f"Its files are kept in {folder / _UNVERIFIED}."
        ) from None
    except Exception as error:  # safetensors and tokenizers report a full disk in their own ways
        raise RunError(f"Could not save the result in {folder}: {first_line(error)}") from error
    finally:
        files.remove(partial)


def generation_file(spec: ModelSpec) -> Path | None:
    return spec.file("generation_config.json")


def _write(setup: ModelSetup, model: Any, folder: Path, stops: list[int], in_run: bool) -> None:
    spec = as_trained(setup.spec, setup.config, stops)
    settings = setup.settings
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    tokenizer = spec.tokenizer_to_save()
    base.generation_config = generation = _with_stop_tokens(setup, base, tokenizer, stops)
    try:
        if model is base:
            _write_whole(setup, model, folder)
        else:
            _write_adapter(spec, model, folder, in_run)
    finally:  # also beside weights that fail their check
        write_generation_config(folder, generation, None if settings.from_scratch else generation_file(spec))
        write_spec(folder, spec.saved(whole=model is base))
        copy_processor(spec, folder)
        if processor := processor_of(setup.tokenizer):
            processor.write_overrides(folder)
        name = settings.tokenizer or spec.tokenizer_source
        revision = settings.model_revision if name == settings.model else None
        origin = local_folder(name, revision, TOKENIZER_FILES) if name and not Path(name).is_file() else None
        write_tokenizer(folder, tokenizer, origin, settings.trust_remote_code)


def _write_whole(setup: ModelSetup, model: Any, folder: Path) -> None:
    settings, state = setup.settings, model.state_dict(keep_vars=True)
    weights = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if not settings.from_scratch:
        changed = {name for name, value in weights.items() if value.requires_grad and settings.trains}
        try:
            write_model(folder, model, weights, changed, setup.spec, settings.trust_remote_code)
            verify_model(folder, model, weights, settings.trust_remote_code)
            return
        except Exception as error:  # whatever has become of the base, the training must not be lost
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            console.notice(f"The result has only what the loaded model holds of its base: {first_line(error)}")
        for file in list(folder.iterdir()):
            files.remove(file)
    plain = copy.copy(model)
    plain.generation_config = GenerationConfig()  # transformers refuses to save some settings that it loads
    if getattr(setup.spec.config, "quantization_config", None):
        plain._weight_conversions = None  # they would quantise the expanded weights again
    with unless_imported("deepspeed", accelerate.utils.other, "is_deepspeed_available"):
        plain.save_pretrained(folder, max_shard_size="4GB")
    verify_model(folder, model, weights, settings.trust_remote_code)


def _write_adapter(spec: ModelSpec, model: Any, folder: Path, in_run: bool) -> None:
    from truetune.model.lora.text_model_names import add_short_names, make_portable

    base, own = model.get_base_model(), model.peft_config["default"]
    model.peft_config["default"] = config = copy.deepcopy(own)
    try:
        make_portable(config, base)
        whole = _needs_whole_embeddings(spec, base)
        model.save_pretrained(folder, state_dict=dict(model.state_dict()), save_embedding_layers=whole)
    finally:
        model.peft_config["default"] = own
    add_short_names(folder / "adapter_model.safetensors", base)
    if not in_run:  # a run has had its own since it started
        fingerprints.write_fingerprints(folder, {"model": fingerprints.of_base(spec)})
    verify_adapter(folder, model, spec)


def _move_into(folder: Path, partial: Path) -> None:
    """An earlier save's files that would load in place of these go. A licence or a card that is there stays."""
    for stale in [*folder.glob("model*.safetensors*"), *tokenizer_files(folder)]:
        if _SAVED_BEFORE.fullmatch(stale.name) and not (partial / stale.name).exists():
            files.remove(stale)
    for file in sorted(partial.iterdir(), key=lambda file: file.name in _LAST):
        if file.is_dir():
            files.remove(folder / file.name)
        if file.suffix not in ("", ".md") or not (folder / file.name).exists():
            file.replace(folder / file.name)


def copy_processor(spec: ModelSpec, folder: Path) -> None:
    """A multimodal model's image and audio settings. Its old chat template must not outrank the trained one."""
    for name in _PROCESSOR_FILES if spec.config.sub_configs else ():
        trained = spec.adapter and find_file(spec.adapter, name, spec.adapter_revision)
        if file := trained or find_file(spec.base, name, spec.revision):
            values = json.loads(text := file.read_text(encoding="utf-8"))
            values.pop("chat_template", None)
            write_json(folder / name, values, text)


def _needs_whole_embeddings(spec: ModelSpec, model: Any) -> bool:
    """Whether the vocabulary grew by rows that the adapter does not hold in another way."""
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    grown = model.config.get_text_config(decoder=True).vocab_size > spec.text_config.vocab_size
    return grown and not all({"token_adapter", "modules_to_save"} & table._modules.keys() for table in tables)


def _with_stop_tokens(setup: ModelSetup, model: Any, tokenizer: Any, trained: list[int]) -> GenerationConfig:
    """Make every config stop at the tokens that the model was trained to end a turn with."""
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    if setup.spec.adapter and find_file(setup.spec.adapter, "generation_config.json", setup.spec.adapter_revision):
        generation = GenerationConfig.from_pretrained(setup.spec.adapter, revision=setup.spec.adapter_revision)
    known = stop_token_ids(generation, tokenizer)
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id if tokenizer.pad_token else tokenizer.eos_token_id
    set_stop_tokens(generation, stop_token_ids(generation, tokenizer, first=trained))
    generation._from_model_config = False
    add_to_model_config(model, trained)
    # Some programs read the tokenizer's end token alone. A template that prints it would change with it, though.
    if trained and trained[0] not in known and "eos_token" not in str(tokenizer.chat_template):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(trained[0])
    return generation
