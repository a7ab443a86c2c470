"""A sequence classifier as a reward function, with its own tokenizer and template."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from truetune import console
from truetune.config import Settings
from truetune.data.tokenizers.encoder import any_of
from truetune.distributed.world import choose_device
from truetune.errors import InputError, first_line
from truetune.model.capabilities import position_limit
from truetune.model.layers.classifier import is_classifier
from truetune.model.precision import DTYPES, inference_precision
from truetune.model.spec import find_file
from truetune.model.weights import fingerprints
from truetune.model.weights.downloads import weight_files
from truetune.rl.rewards.functions import ModelReward
from truetune.runs.models.saved_model import open_saved

_BATCH_TOKENS = 8192


class RewardModel(ModelReward):
    """Its weights load at the first call, so `inspect` and `plan` read its config alone."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self._device, self._remote = name, settings.device, settings.trust_remote_code
        self._precision = settings.precision
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # each thread has its own
        self._adapter = open_saved(name, self._remote) if find_file(name, "adapter_config.json", None) else None
        try:
            if self._adapter:
                self._config, self._tokenizer = self._adapter.spec.config, self._adapter.tokenizer()
            else:
                self._config = AutoConfig.from_pretrained(name, trust_remote_code=self._remote)
                self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=self._remote)
        except Exception as error:  # transformers and the Hub client raise many kinds
            raise InputError(first_line(error)) from None
        if not is_classifier(self._config) or self._config.num_labels != 1:
            raise InputError("it is a model, but not a sequence classifier with one label")
        self._pad: int | None = getattr(self._config.get_text_config(), "pad_token_id", None)
        self._special = any_of(each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special)

    @cached_property
    def digest(self) -> str:
        if self._adapter:
            return fingerprints.digest(self._adapter.spec)
        config = find_file(self.name, "config.json", None)
        return fingerprints.digest_of(fingerprints.fingerprint(config, weight_files(self.name, None)))

    @cached_property
    def parameters(self) -> int:
        config = copy.deepcopy(self._config)
        with torch.device("meta"):
            model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=self._remote)
        return model.num_parameters()

    @cached_property
    def _model(self) -> Any:
        device = choose_device(self._device, self._gpu)
        precision = inference_precision(device, self._precision)
        with console.quiet_libraries():
            if self._adapter:
                return self._adapter.load(self._tokenizer, precision, str(device))
            options = {"config": self._config, "dtype": DTYPES[precision], "trust_remote_code": self._remote}
            return AutoModelForSequenceClassification.from_pretrained(self.name, **options).to(device).eval()

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        rows = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        waiting, scores = sorted(range(len(rows)), key=lambda at: -len(rows[at]["input_ids"])), [0.0] * len(rows)
        while waiting:
            count = max(_BATCH_TOKENS // len(rows[waiting[0]]["input_ids"]), 1)
            count = 1 if getattr(self._config, "summary_type", None) == "last" else count  # XLNet would read padding
            group, waiting = waiting[:count], waiting[count:]
            for at, score in zip(group, self._scores([rows[at] for at in group]), strict=True):
                scores[at] = score
        return scores

    @torch.no_grad()
    def _scores(self, rows: list[dict[str, list[int]]]) -> list[float]:
        """A classifier scores a row's last token that is not its pad token, or with none, the very last."""
        model, pad = self._model, self._pad
        if pad is None or pad < 0:
            pad = min({*range(len(rows) + 1)} - {row["input_ids"][-1] for row in rows})
            model.config.pad_token_id = model.config.get_text_config().pad_token_id = pad
        batch = {
            name: pad_sequence([torch.tensor(row[name]) for row in rows], True, pad if name == "input_ids" else 0)
            for name in rows[0]
        }
        return list(model(**{name: each.to(model.device) for name, each in batch.items()}).logits[:, 0].tolist())

    @cached_property
    def _limit(self) -> int:
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        unused = getattr(table, "padding_idx", None)  # RoBERTa's positions start after it
        positions = position_limit(self._config) or self._tokenizer.model_max_length
        return int(min(positions - (0 if unused is None else unused + 1), self._tokenizer.model_max_length))

    def _text(self, content: str | list[dict[str, str]]) -> str:
        if not isinstance(content, str):
            console.notice(f"The reward model {self.name} reads the text of a chat, and does not see its images.")
            content = "".join(part.get("text", "") for part in content)
        while self._special.search(content):  # or an answer could forge a turn, even with one token inside another
            content = self._special.sub("", content)
        return content

    def _encode(self, prompt: Any, completion: Any) -> dict[str, list[int]]:
        chat = [
            message | {"content": self._text(message.get("content") or "")}
            for side, role in ((prompt, "user"), (completion, "assistant"))
            for message in ([{"role": role, "content": side}] if isinstance(side, str) else side)
        ]
        if self._tokenizer.chat_template:
            encoded = dict(self._tokenizer.apply_chat_template(chat, return_dict=True))
        else:  # an encoder takes the two as a pair of texts
            encoded = dict(self._tokenizer("\n\n".join(each["content"] for each in chat[:-1]), chat[-1]["content"]))
        if len(encoded["input_ids"]) > (limit := self._limit):
            console.notice(f"The reward model {self.name} reads {limit:,} tokens, so longer chats lose their middle.")
            return {name: values[: limit // 2] + values[limit // 2 - limit :] for name, values in encoded.items()}
        return encoded
