"""The trained model, saved as a folder that `from_pretrained` loads."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import accelerate.utils.other
from transformers import GenerationConfig

from truetune import files
from truetune.compat import unless_imported
from truetune.distributed.engines.engine import Engine
from truetune.errors import RunError, first_line
from truetune.model.source import ModelSource, find_file
from truetune.model.stop_tokens import add_to_model_config, set_stop_tokens, stop_token_ids
from truetune.runs.setup import RunSetup

_LAST = ("config.json", "adapter_config.json")  # with these in place, the folder looks like a model
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def save_result(setup: RunSetup, engine: Engine, folder: Path, turn_ends: Sequence[int] = ()) -> None:
    """Every rank calls this. The main one writes."""
    folder.mkdir(parents=True, exist_ok=True)
    model = engine.whole_model(folder)
    if not engine.world.is_main:
        return
    partial = folder / f"{files.PARTIAL_PREFIX}result"
    try:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        tokenizer = copy.deepcopy(setup.tokenizer)  # training may go on with the one that it has
        generation = _with_stop_tokens(setup, base, tokenizer, list(setup.data.stop_token_ids or turn_ends))
        # transformers refuses to save generation settings that it loads without complaint, so they are written apart.
        base.generation_config = GenerationConfig()
        with unless_imported("deepspeed", accelerate.utils.other, "is_deepspeed_available"):
            options = {} if model is base else {"save_embedding_layers": _needs_whole_embeddings(setup.source, base)}
            weights = None if model is engine.scorer.model else dict(model.state_dict())
            model.save_pretrained(partial, state_dict=weights, max_shard_size="4GB", **options)
        base.generation_config = generation
        generation.to_json_file(partial / "generation_config.json")
        set_template_defaults(tokenizer, setup.settings.chat_template_kwargs)
        tokenizer.save_pretrained(partial)
        copy_processor(setup.source, partial)
        files.flush_to_disk(partial)
        for file in sorted(partial.iterdir(), key=lambda file: file.name in _LAST):
            if file.is_dir():
                files.remove(folder / file.name)
            file.replace(folder / file.name)
    except Exception as error:  # safetensors and tokenizers report a full disk in their own ways
        raise RunError(f"Could not save the result in {folder}: {first_line(error)}") from error
    finally:
        files.remove(partial)


def set_template_defaults(tokenizer: Any, variables: dict[str, Any] | None) -> None:
    """Other programs know nothing of a run's `chat_template_kwargs`, so the template itself gets them as defaults."""
    if tokenizer.chat_template and variables:
        defaults = "".join(
            f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
            for name, value in variables.items()
            if name.isidentifier()
        )
        tokenizer.chat_template = defaults + tokenizer.get_chat_template().removeprefix(defaults)


def copy_processor(source: ModelSource, folder: Path) -> None:
    """A multimodal model's image and audio settings. Its old chat template must not outrank the trained one."""
    for name in _PROCESSOR_FILES if source.config.sub_configs else ():
        if (file := find_file(source.base, name, source.revision)) is not None:
            values = json.loads(file.read_text(encoding="utf-8"))
            values.pop("chat_template", None)
            (folder / name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _needs_whole_embeddings(source: ModelSource, model: Any) -> bool:
    """Whether the vocabulary grew by rows that the adapter does not hold in another way."""
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    grown = model.config.get_text_config(decoder=True).vocab_size > source.text_config.vocab_size
    return grown and not all({"token_adapter", "modules_to_save"} & table._modules.keys() for table in tables)


def _with_stop_tokens(setup: RunSetup, model: Any, tokenizer: Any, trained: list[int]) -> GenerationConfig:
    """Make every config stop at the tokens that the model was trained to end a turn with."""
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    if setup.source.adapter and find_file(
        setup.source.adapter, "generation_config.json", setup.source.adapter_revision
    ):
        generation = GenerationConfig.from_pretrained(setup.source.adapter, revision=setup.source.adapter_revision)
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
