"""The trained model, saved as a folder that `from_pretrained` loads."""

import copy
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from truetune import files
from truetune.errors import RunError, first_line
from truetune.parallel.engine import Engine
from truetune.run.job import Job

_LAST = ("config.json", "adapter_config.json")  # with these in place, the folder looks like a model


def save_result(job: Job, engine: Engine, folder: Path) -> None:
    """Every rank calls this. The main one writes."""
    weights = engine.whole_weights()
    if not engine.world.is_main:
        return
    partial = folder / f"{files.PARTIAL_PREFIX}result"
    try:
        generation = _with_stop_tokens(job, engine.scorer.base)
        with engine.scorer.plain_model() as model:
            model.save_pretrained(partial, state_dict=weights)
        generation.save_pretrained(partial)
        job.tokenizer.save_pretrained(partial)
        files.flush_to_disk(partial)
        for file in sorted(partial.iterdir(), key=lambda file: file.name in _LAST):
            if file.is_dir():
                files.remove(folder / file.name)
            file.replace(folder / file.name)
    except Exception as error:  # safetensors and tokenizers report a full disk in their own ways
        raise RunError(f"Could not save the result in {folder}: {first_line(error)}") from error
    finally:
        files.remove(partial)


def _with_stop_tokens(job: Job, model: Any) -> GenerationConfig:
    """Make the model stop at the tokens that it was trained to end a turn with."""
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    candidates = [*job.data.stop_token_ids, *own, job.tokenizer.eos_token_id]
    stops = list(dict.fromkeys(token for token in candidates if token is not None))
    if stops:
        generation.eos_token_id = job.source.text_config.eos_token_id = stops if len(stops) > 1 else stops[0]
        model.config.get_text_config(decoder=True).eos_token_id = generation.eos_token_id
    if generation.pad_token_id is None:
        generation.pad_token_id = job.tokenizer.pad_token_id if job.tokenizer.pad_token else job.tokenizer.eos_token_id
    generation._from_model_config = False
    model.generation_config = generation
    return generation
