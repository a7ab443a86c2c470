"""Tokens that the model has not learned: room for new ones, and which rows must train beside an adapter."""

import re
from collections.abc import Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from truetune.config import RunConfig
from truetune.errors import InputError, first_line
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import stop_token_ids
from truetune.notices import notice
from truetune.objectives import objective_class

ROWS_FROZEN = "token_rows_frozen"  # the code of the notice
_EMPTY_ROW = 0.05  # of the usual row's length
_SAMPLED_ROWS = 256
_TABLE = re.compile(r"\.(embed_(tokens|in|out)|wte|lm_head|word_embeddings)(\.token_adapter)?(\.base_layer)?\.weight$")


def per_layer_embedding(model: PreTrainedModel) -> nn.Embedding | None:
    """Return the second embedding that Gemma 3n and Gemma 4 can have, which gives each layer an input of its own."""
    if getattr(model.config.get_text_config(decoder=True), "hidden_size_per_layer_input", None):
        return model.get_per_layer_input_embeddings()
    return None


def token_tables(model: PreTrainedModel) -> list[nn.Embedding | nn.Linear]:
    """Return the modules that have a row for each token."""
    tables = [model.get_input_embeddings(), model.get_output_embeddings(), per_layer_embedding(model)]
    return [table for table in tables if table is not None]


def grow_embeddings(model: PreTrainedModel, vocab_size: int) -> None:
    """Add rows up to `vocab_size`. They start at the mean of the others, so predictions stay nearly as they were."""
    if vocab_size <= model.get_input_embeddings().weight.shape[0]:
        return
    notice("embedding_grows", f"The embedding grows to {vocab_size:,} rows, for the tokenizer's new tokens.")
    known_rows = [table.weight.shape[0] for table in token_tables(model)]
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for table, known in zip(token_tables(model), known_rows, strict=True):
        for parameter in table.parameters():
            parameter.data[known:] = parameter.data[:known].mean(0)


def rows_needed(spec: ModelSpec, vocab_size: int, trains: bool = False) -> int:
    """Return the rows that the embedding must have: an adapter's own copy of it may have more than `vocab_size`."""
    saved = _rows_in_adapter(spec)
    if saved is None:
        return vocab_size
    return max(saved, vocab_size) if trains else saved


def untrained_tokens(
    model: PreTrainedModel, spec: ModelSpec, config: RunConfig, vocab_size: int, marker_token_ids: Sequence[int]
) -> list[int]:
    """Find the new tokens, and those of the data's markers that the model shows no sign of having been trained on."""
    markers = [token for token in marker_token_ids if token != getattr(spec.config, "image_token_id", None)]
    stops = set(stop_token_ids(model.config.get_text_config(decoder=True), getattr(model, "generation_config", None)))
    found = set(range(spec.text_config.vocab_size, vocab_size)) | _empty_rows(model, markers)
    is_base_model = bool(stops) and stops.isdisjoint(markers)  # it does not stop at the template's markers
    if is_base_model and not objective_class(config.objective.objective).continues_text:
        found |= set(markers)
    if spec.tokenizer_source and config.changed("new_tokens", "chat_template", "tokenizer"):
        found |= _unknown_to_own_tokenizer(spec, config, vocab_size, markers) - stops
    if found and config.rewards.vllm_server_base_url and config.adapter.lora_r:
        _leave_rows_for_vllm(config, len(found))
        return []
    return sorted(found)


def _leave_rows_for_vllm(config: RunConfig, count: int) -> None:
    """vLLM loads no adapter with rows. Rewards can do without them, but rows of answers need their end token."""
    text = f"The model seems untrained on {count} of the chat template's tokens, whose rows vLLM cannot take."
    if not objective_class(config.objective.objective).learns_from_rewards:
        raise InputError(text, remedy="Leave `vllm_server_base_url` out.")
    notice(
        ROWS_FROZEN,
        f"{text} They stay as they are, so it may learn slowly to end its turn.",
        settings=["vllm_server_base_url"],
        remedy="To avoid that, start from a short SFT run's export.",
    )


def _rows_in_adapter(spec: ModelSpec) -> int | None:
    if not spec.adapter:
        return None
    file = spec.own_file("adapter_model.safetensors")
    if file is None:
        return None
    try:
        with safe_open(file, "pt") as weights:
            names = filter(_TABLE.search, weights.keys())
            return next((int(weights.get_slice(name).get_shape()[0]) for name in names), None)
    except SafetensorError as error:
        raise InputError(f"Cannot load the adapter {spec.adapter}: {first_line(error)}") from None


def _empty_rows(model: PreTrainedModel, markers: Sequence[int]) -> set[int]:
    weight = model.get_input_embeddings().weight
    if weight.is_meta or type(weight.data) is not torch.Tensor or not weight.numel():
        return set()
    sample = weight[:: len(weight) // _SAMPLED_ROWS + 1]
    usual_length = sample.float().norm(dim=1).median()
    return {token for token in markers if weight[token].float().norm() < _EMPTY_ROW * usual_length}


def _unknown_to_own_tokenizer(spec: ModelSpec, config: RunConfig, vocab_size: int, markers: Sequence[int]) -> set[int]:
    """Find the tokens that the model's own tokenizer lacks, or that its own template never uses."""
    revision = spec.revision_of(spec.tokenizer_source)
    try:
        own = AutoTokenizer.from_pretrained(
            spec.tokenizer_source, revision=revision, trust_remote_code=spec.trust_remote_code
        )
    except Exception:  # the model brings no tokenizer, so there is nothing to compare with
        return set()
    if len(own) <= len(own.added_tokens_decoder) + 1:  # nor does it here: these are special tokens alone
        return set()
    found = set(range(len(own), vocab_size))
    added_ids = own.get_added_vocab()
    found |= {added_ids[token] for token in config.model.new_tokens if token in added_ids}
    if config.data.chat_template:
        for index in set(markers) - {own.bos_token_id, own.eos_token_id}:
            token = own.added_tokens_decoder.get(index)
            if token is not None and token.content not in str(own.chat_template):
                found.add(index)
    return found
