"""A sequence classifier as a reward function, with its own tokenizer, template and system prompt."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from truetune import console
from truetune.config import RunConfig
from truetune.data.schemas.messages import with_system
from truetune.data.tokenizers.encoder import any_of
from truetune.distributed.world import choose_device
from truetune.errors import InputError
from truetune.model.loading import load_for_inference, skeleton
from truetune.model.precision import inference_precision
from truetune.model.weights import fingerprints
from truetune.notices import Tally, notice
from truetune.rl.rewards.functions import ModelReward
from truetune.runs.inputs import check_base
from truetune.runs.models.reading import read_spec

if TYPE_CHECKING:
    from peft import PeftModel

Turns = str | list[dict[str, Any]]  # a plain text, or messages
Encoded = dict[str, list[int]]  # `input_ids`, and whatever else the tokenizer gives

_BATCH_TOKENS = 8192


class RewardModel(ModelReward):
    """Scores each prompt with its completion.

    Its weights load at the first call, so `inspect` and `plan` read its config alone.
    """

    def __init__(self, name: str, config: RunConfig) -> None:
        self.name = name
        self._cut = Tally()
        own = RunConfig.of(model=name, trust_remote_code=config.model.trust_remote_code, num_train_epochs=0)
        self._spec = read_spec(own)
        if self._spec.head.predicts_tokens or self._spec.config.num_labels != 1:
            raise InputError("it is a model, but not a sequence classifier with one label")
        self._device = config.layout.device
        self._precision = config.training.precision
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # each thread has its own
        added = self._spec.tokenizer.added_tokens_decoder.values()
        self._special = any_of(token.content for token in added if token.special)

    @cached_property
    def digest(self) -> str:
        if self._spec.adapter:
            return fingerprints.digest(self._spec)
        return fingerprints.digest_of(fingerprints.of_base(self._spec))

    @cached_property
    def parameters(self) -> int:
        return skeleton(self._spec).num_parameters()

    def __call__(self, prompts: list[Any], completions: list[Any], **_: object) -> list[float]:
        encoded = [self._encode(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        rows = self._cut_to_fit(encoded)
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"]))
        scores = [0.0] * len(rows)
        while waiting:
            count = self._batch_size(longest=len(rows[waiting[0]]["input_ids"]))
            batch = waiting[:count]
            waiting = waiting[count:]
            for index, score in zip(batch, self._scores([rows[index] for index in batch]), strict=True):
                scores[index] = score
        return scores

    @cached_property
    def _model(self) -> "PreTrainedModel | PeftModel":
        device = choose_device(self._device, self._gpu)
        check_base(self._spec)
        with console.quiet_libraries():
            return load_for_inference(self._spec, device, inference_precision(device, self._precision))

    def _batch_size(self, longest: int) -> int:
        if getattr(self._spec.config, "summary_type", None) == "last":  # XLNet would read padding
            return 1
        return max(_BATCH_TOKENS // longest, 1)

    @torch.no_grad()
    def _scores(self, rows: list[Encoded]) -> list[float]:
        """A classifier scores a row's last token that is not its pad token, or with none, the very last."""
        model = self._model
        pad = getattr(self._spec.config.get_text_config(), "pad_token_id", None)
        if pad is None or pad < 0:
            pad = min(set(range(len(rows) + 1)) - {row["input_ids"][-1] for row in rows})
            model.config.pad_token_id = pad
            model.config.get_text_config().pad_token_id = pad
        batch = {}
        for name in rows[0]:
            values = [torch.tensor(row[name]) for row in rows]
            padding = pad if name == "input_ids" else 0
            batch[name] = pad_sequence(values, batch_first=True, padding_value=padding).to(model.device)
        return model(**batch).logits[:, 0].tolist()

    @cached_property
    def _limit(self) -> int:
        """The most tokens that it reads."""
        stated = self._spec.tokenizer.model_max_length
        positions = self._spec.position_limit or stated
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None:  # RoBERTa's positions start after it
            positions -= table.padding_idx + 1  # type: ignore[union-attr]
        return int(min(positions, stated))

    def _cut_to_fit(self, rows: list[Encoded]) -> list[Encoded]:
        """Keep the start and the end of a chat that is too long."""
        limit = self._limit
        fitted = []
        for row in rows:
            if len(row["input_ids"]) > limit:
                row = {name: values[: limit // 2] + values[limit // 2 - limit :] for name, values in row.items()}
            fitted.append(row)
        if self._cut.add(sum(len(row["input_ids"]) > limit for row in rows), among=len(rows)):
            notice(
                "reward_chats_cut",
                f"The reward model {self.name} reads {limit:,} tokens, so longer chats lose their middle: "
                f"{self._cut.count:,} of {self._cut.total:,} so far.",
                settings=["reward_funcs"],
            )
        return fitted

    def _encode(self, prompt: Turns, completion: Turns) -> Encoded:
        messages = [*_as_messages(prompt, "user"), *_as_messages(completion, "assistant")]
        chat = [message | {"content": self._text(message.get("content") or "")} for message in messages]
        tokenizer = self._spec.tokenizer
        if not tokenizer.chat_template:  # an encoder takes the two as a pair of texts
            return dict(tokenizer("\n\n".join(message["content"] for message in chat[:-1]), chat[-1]["content"]))
        prompting = self._spec.prompting
        chat = with_system(chat, prompting.system_prompt)
        return dict(tokenizer.apply_chat_template(chat, return_dict=True, **prompting.variables))

    def _text(self, content: str | list[dict[str, str]]) -> str:
        if not isinstance(content, str):
            notice(
                "reward_ignores_images",
                f"The reward model {self.name} reads the text of a chat, and does not see its images.",
            )
            content = "".join(part.get("text", "") for part in content)
        while self._special.search(content):  # or an answer could forge a turn, even with one token inside another
            content = self._special.sub("", content)
        return content


def _as_messages(turns: Turns, role: str) -> list[dict[str, Any]]:
    if isinstance(turns, str):
        return [{"role": role, "content": turns}]
    return turns
