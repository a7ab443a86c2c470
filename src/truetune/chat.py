"""Talking to a run or a model, with the template, system prompt and stop tokens that it was trained with."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch

from truetune import console
from truetune.config.groups.training import Precision
from truetune.core.prompting import PromptTokens
from truetune.data.row_encoder import PROMPT_TOO_LONG, RowEncoder
from truetune.data.schemas.messages import with_system
from truetune.errors import InputError, RunError, first_line
from truetune.inference.loaded_model import LoadedModel, vision_of
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Completion, Key, Prompt, Sampling, chat_sampling
from truetune.inference.text import TextStream
from truetune.model.spec import ModelSpec
from truetune.notices import Notice, send
from truetune.runs.opening import open_model

Messages = Sequence[Mapping[str, Any]]
Notify = Callable[[str], None]


class AnswerOptions(TypedDict, total=False):
    """The keywords that say how one answer is written."""

    max_new_tokens: int
    temperature: float
    top_p: float
    notify: Notify | None


class Chat(LoadedModel):
    """A model that answers conversations as it was trained to. It keeps none, so one object can serve many threads.

    Args:
        model: A run, a checkpoint, an export, a model's folder or a Hub id.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default a GPU if there is one.
        precision: `fp32`, `bf16` or `fp16`. By default bf16 on a GPU that has it, and otherwise fp32.
        trust_remote_code: Let code that comes with the model run.

    Attributes:
        model: The transformers model, or the peft model around it.
        tokenizer: Its tokenizer, with the chat template that it was trained with.
        system_prompt: What a conversation with no system message gets. Set it to None for none.
        has_template: False for a model that is no chat model. It continues the last message as text.
        context_length: The model's positions, for prompt and answer together, or None if it has no limit.
        stop_token_ids: The tokens that end an answer.

    Raises:
        InputError: If the model cannot be opened, or is a reward model.

    Examples:
        >>> chat = truetune.Chat("runs/router")
        >>> chat.answer([{"role": "user", "content": "My card was declined."}])
        'billing'
    """

    def __init__(
        self,
        model: str | Path | ModelSpec,
        *,
        device: str | None = None,
        precision: Precision | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        with console.quiet_libraries():
            if isinstance(model, ModelSpec):
                spec = model
            else:
                spec = open_model(model, trust_remote_code)
        super().__init__(spec, device, precision)
        vision = vision_of(self.model, self.tokenizer)
        self._sampler = Sampler(self.model, self.stop_token_ids, max_rows=1, vision=vision)
        self._encoder = RowEncoder(self.prompting, vocabulary=self.vocabulary, context=self.context_length)
        self._one_at_a_time = threading.Lock()

    def answer(self, messages: Messages, **options: Unpack[AnswerOptions]) -> str:
        """Write the next answer of a conversation.

        Args:
            messages: The conversation so far, as for `stream`.
            **options: Those of `stream`.

        Returns:
            The answer's text, without its stop token.

        Examples:
            >>> chat.answer([{"role": "user", "content": "Name a colour."}], temperature=0.7)
            'Teal.'
        """
        return "".join(self.stream(messages, **options))

    def stream(
        self,
        messages: Messages,
        *,
        max_new_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 1.0,
        notify: Notify | None = None,
    ) -> Generator[str, None, None]:
        """Write the next answer piece by piece. Closing the iterator stops the model.

        Args:
            messages: Dicts with a `role` and a `content`, which is text or a list of text and image parts. Where they
                do not all fit the model's context, the oldest exchanges are left out.
            max_new_tokens: The longest answer.
            temperature: 0 takes the likeliest token. Above that, the draws follow torch's seed.
            top_p: Sample among the likeliest tokens, up to this share.
            notify: Gets the text of a notice, in the log's place, when messages are left out or the answer is cut.

        Yields:
            New text, in whole characters.

        Raises:
            InputError: If the last message is empty, or alone fills the context.

        Examples:
            >>> for piece in chat.stream([{"role": "user", "content": "Tell me a story."}]):
            ...     print(piece, end="")
        """
        sampling = chat_sampling(max_new_tokens, temperature, top_p)
        prompt = self._fitted_prompt(messages, max_new_tokens, notify)
        text = TextStream(self.tokenizer, prompt.ids)
        with closing(self._generate(prompt, sampling)) as growing:
            for completion in growing:
                piece = "" if completion.finished else text.add(completion.ids[-1:])
                if piece:
                    yield piece
        if not completion.finished:
            _tell(_answer_is_cut(len(completion.ids), max_new_tokens), notify)
        rest = text.add([], last=True)
        if rest:
            yield rest

    def encode(self, messages: Messages) -> list[int]:
        """Turn a conversation into the prompt that the model sees.

        Args:
            messages: The conversation so far.

        Returns:
            The token ids that training puts before an answer.

        Examples:
            >>> print(chat.tokenizer.decode(chat.encode([{"role": "user", "content": "Hello"}])))
        """
        return self._prompt(messages).ids

    def with_system(self, messages: Messages) -> list[Mapping[str, Any]]:
        """Return the messages, after `system_prompt` if they have no system message."""
        return with_system(messages, self.system_prompt)

    def _prompt(self, messages: Messages) -> PromptTokens:
        with self._one_at_a_time:
            return self._encoder.chat_prompt(self.with_system(messages), adds_system=False, with_images=True)

    def _fitted_prompt(self, messages: Messages, max_new_tokens: int, notify: Notify | None) -> PromptTokens:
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
        text = f"The oldest {first - questions[0]} messages no longer fit in the model's context."
        _tell(Notice("messages_left_out", text), notify)
        return prompt

    def _generate(self, prompt: PromptTokens, sampling: Sampling) -> Generator[Completion, None, None]:
        """Yield the completion after each token. Threads take turns, a token at a time."""
        seed = int(torch.randint(1 << 62, ())) if sampling.temperature else 0
        self._sampler.stop_token_ids = frozenset(self.stop_token_ids)
        steps = self._sampler.stream([Prompt(prompt.ids, key=Key(seed), images=prompt.images)], sampling)
        while True:
            try:
                with self._one_at_a_time, console.quiet_libraries():
                    rollout = next(steps, None)
            except Exception as error:  # a model's own code can raise anything
                raise RunError(f"The model could not answer: {first_line(error)}") from error
            if rollout is None:
                return
            yield rollout.completion


def _answer_is_cut(tokens: int, max_new_tokens: int) -> Notice:
    if tokens == max_new_tokens:
        return Notice("answer_cut", f"The answer was cut at {tokens:,} tokens by max_new_tokens.", ("max_new_tokens",))
    return Notice("answer_cut", f"The answer was cut at {tokens:,} tokens by the end of the model's context.")


def _tell(record: Notice, notify: Notify | None) -> None:
    if notify is None:
        send(record)
    else:
        notify(str(record))
