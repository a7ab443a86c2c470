"""Talking to a run or a model, with the template and stop tokens that it was trained with."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config.groups.training import Precision
from truetune.core.prompting import PromptTokens
from truetune.data.images.processor import use_processor_template
from truetune.data.row_encoder import PROMPT_TOO_LONG, RowEncoder
from truetune.data.schemas.messages import opens_with_system
from truetune.errors import InputError, RunError, first_line
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.inference.text import TextStream
from truetune.notices import notice
from truetune.runs.opening import open_model

Messages = Sequence[Mapping[str, Any]]


class Chat:
    """A loaded model. It keeps no conversation, so one object can serve many."""

    def __init__(
        self,
        model: str | Path,
        *,
        device: str | None = None,
        precision: Precision | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from truetune.inference.images import vision_of
        from truetune.inference.sampler import Sampler
        from truetune.model.loading import load_for_inference

        with console.quiet_libraries():
            spec = open_model(model, trust_remote_code)
        if not spec.head.predicts_tokens:
            raise InputError(f"{model} is a reward model, which gives scores and not text. Use truetune eval.")
        self._one_at_a_time = threading.Lock()
        with console.quiet_libraries():
            device, precision = _placement(device, precision, spec.precision)
            self.tokenizer = spec.tokenizer
            self.model = load_for_inference(spec, device, precision)
        self.stop_token_ids = list(spec.prompting.stop_token_ids)
        self._sampler = Sampler(
            self.model, self.stop_token_ids, max_rows=1, vision=vision_of(self.model, self.tokenizer)
        )
        use_processor_template(self.tokenizer)
        self.context_length = self._sampler.context_length
        self.has_template = spec.is_chat
        self.system_prompt = spec.prompting.system_prompt if self.has_template else None
        if self.system_prompt:
            text = f"A chat with no system message gets the run's system_prompt: {self.system_prompt!r:.80}"
            notice("inherited", text)
        self.prompting = spec.prompted(system_prompt=self.system_prompt, is_chat=self.has_template).prompting
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        self._encoder = RowEncoder(self.prompting, vocabulary=vocabulary, context=self.context_length)

    def answer(self, messages: Messages, **options: Any) -> str:
        return "".join(self.stream(messages, **options))

    def stream(
        self,
        messages: Messages,
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        notify: Callable[[str], None] = console.notice,
    ) -> Generator[str, None, None]:
        """Yield the answer in new pieces. Temperature 0 is greedy. Closing the iterator stops the model."""
        check_sampling(max_new_tokens, temperature, top_p)
        prompt = self._fitted_prompt(messages, max_new_tokens, notify)
        text = TextStream(self.tokenizer, prompt.ids)
        with closing(self._generate(prompt, Sampling(max_new_tokens, temperature, top_p))) as growing:
            for completion in growing:
                if not completion.finished and (piece := text.add(completion.ids[-1:])):
                    yield piece
        if not completion.finished:
            reason = "max_new_tokens" if len(completion.ids) == max_new_tokens else "the end of the model's context"
            notify(f"The answer was cut at {len(completion.ids):,} tokens by {reason}.")
        if rest := text.add([], last=True):
            yield rest

    def encode(self, messages: Messages) -> list[int]:
        """The prompt's tokens, as training makes them. A model with no template continues the last message."""
        return self._prompt(messages).ids

    def with_system(self, messages: Messages) -> list[Any]:
        """With `system_prompt`, where the conversation has no system message."""
        if not self.system_prompt or opens_with_system(messages):
            return list(messages)
        return [{"role": "system", "content": self.system_prompt}, *messages]

    def _prompt(self, messages: Messages) -> PromptTokens:
        return self._encoder.chat_prompt(self.with_system(messages), with_system=False, with_images=True)

    def _fitted_prompt(self, messages: Messages, max_new_tokens: int, notify: Callable[[str], None]) -> PromptTokens:
        """Leave out the oldest exchanges until there is room to answer."""
        if not messages or not messages[-1]["content"]:
            raise InputError("The message is empty.")
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        context = self.context_length
        if not context or len(questions) < 2:
            return self._prompt(messages)

        def from_question(first: int) -> Messages:
            return [*messages[: questions[0]], *messages[first:]]

        def fits(first: int) -> bool:
            try:
                return len(self._prompt(from_question(first)).ids) + min(max_new_tokens, context // 4) <= context
            except InputError as error:
                if error.notice.code != PROMPT_TOO_LONG:
                    raise
                return False

        if fits(questions[0]):
            return self._prompt(messages)
        first = questions[bisect_left(questions, True, 1, len(questions) - 1, key=fits)]
        prompt = self._prompt(from_question(first))
        notify(f"The oldest {first - questions[0]} messages no longer fit in the model's context.")
        return prompt

    def _generate(self, prompt: PromptTokens, sampling: Sampling) -> Generator[Completion, None, None]:
        """The completion, after each token. Its draws follow torch's seed. Threads take turns, a token at a time."""
        import torch

        key = Key(int(torch.randint(1 << 62, ())) if sampling.temperature else 0)
        self._sampler.stop_token_ids = frozenset(self.stop_token_ids)
        steps = self._sampler.stream([Prompt(prompt.ids, key=key, images=prompt.images)], sampling)
        while True:
            try:
                with self._one_at_a_time, console.quiet_libraries():
                    rollout = next(steps, None)
            except Exception as error:  # a model's own code can raise anything
                raise RunError(f"The model could not answer: {first_line(error)}") from error
            if rollout is None:
                return
            yield rollout.completion


def check_sampling(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}.")
    Sampling(max_new_tokens, temperature, top_p)


def _placement(device: str | None, asked: Precision | None, trained_in: Precision | None) -> tuple[str, Precision]:
    from truetune.distributed.world import choose_device
    from truetune.model.precision import choose_precision, inference_precision

    chosen = choose_device(device)
    return str(chosen), choose_precision(asked, chosen) if asked else inference_precision(chosen, trained_in)
