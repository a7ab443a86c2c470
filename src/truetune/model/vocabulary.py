"""Tokens that the model has not learned: room for new ones, and which rows must train beside an adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from truetune import console
from truetune.config import Settings
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import stop_token_ids

_EMPTY_ROW = 0.05  # of the usual row's length


def grow_embeddings(model: Any, vocab_size: int) -> None:
    """New rows start at the mean of the others, which leaves the model's predictions nearly as they were."""
    if vocab_size <= (known := model.get_input_embeddings().weight.shape[0]):
        return
    console.notice(f"The embedding grows to {vocab_size:,} rows, for the tokenizer's new tokens.")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in table.parameters():
            parameter.data[known:] = parameter.data[:known].mean(0)


def untrained_tokens(
    model: Any, spec: ModelSpec, settings: Settings, vocab_size: int, markers: Sequence[int]
) -> list[int]:
    """New tokens, and those of the data's `markers` that the model shows no sign of having been trained on."""
    stops = set(stop_token_ids(model.config.get_text_config(decoder=True), getattr(model, "generation_config", None)))
    found = set(range(spec.text_config.vocab_size, vocab_size)) | _empty_rows(model, markers)
    if settings.objective != "pretrain" and stops and stops.isdisjoint(markers):
        found |= set(markers)  # it does not stop at the template's markers, so it is a base model
    if spec.tokenizer_source and (settings.new_tokens or settings.chat_template or settings.tokenizer):
        found |= _unknown_to_own_tokenizer(spec, settings, vocab_size, markers) - stops
    return sorted(found)


def _empty_rows(model: Any, markers: Sequence[int]) -> set[int]:
    weight = model.get_input_embeddings().weight
    if weight.is_meta or type(weight.data) is not torch.Tensor or not weight.numel():
        return set()
    usual = weight[:: len(weight) // 256 + 1].float().norm(dim=1).median()
    return {token for token in markers if weight[token].float().norm() < _EMPTY_ROW * usual}


def _unknown_to_own_tokenizer(spec: ModelSpec, settings: Settings, vocab_size: int, markers: Sequence[int]) -> set[int]:
    revision = settings.model_revision if spec.tokenizer_source == settings.model else spec.revision
    try:
        own = AutoTokenizer.from_pretrained(
            spec.tokenizer_source, revision=revision, trust_remote_code=settings.trust_remote_code
        )
    except Exception:  # the model brings no tokenizer, so there is nothing to compare with
        return set()
    if len(own) <= len(own.added_tokens_decoder) + 1:  # nor does it here: these are special tokens alone
        return set()
    found = set(range(len(own), vocab_size))
    found |= {index for token in settings.new_tokens if (index := own.get_added_vocab().get(token)) is not None}
    if settings.chat_template:
        usual = {own.bos_token_id, own.eos_token_id}
        added = {index: token.content for index, token in own.added_tokens_decoder.items() if index not in usual}
        found |= {index for index in markers if index in added and added[index] not in str(own.chat_template)}
    return found
