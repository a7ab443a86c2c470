"""Talking to a run or a model, with the template and stop tokens that it was trained with."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from truetune import console
from truetune.data.rendering.template import OTHER_TEMPLATE, Template
from truetune.data.rendering.turns import END_THINK, THINK
from truetune.data.schemas.rows import BadRow, Dropped
from truetune.data.tokenizers.encoder import BREAK, Encoder, any_of
from truetune.errors import InputError, RunError, first_line
from truetune.runs.saved_model import find_saved, stop_token_ids

Messages = Sequence[Mapping[str, str]]


class Chat:
    """A loaded model. It keeps no conversation, so one object can serve many."""

    def __init__(self, model: str | Path, *, device: str | None = None, trust_remote_code: bool = False) -> None:
        saved = find_saved(model, trust_remote_code)
        self._one_at_a_time = threading.Lock()
        with console.quiet_libraries():
            device, precision = _placement(device)
            self.tokenizer = saved.tokenizer()
            self.model = saved.load(self.tokenizer, precision, device)
        self.stop_token_ids = stop_token_ids(self.model.generation_config)
        self.context_length: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        self.has_template = saved.is_chat(self.tokenizer)
        self._encoder = Encoder(self.tokenizer)
        self._template = Template(self._encoder, {}, datetime.now()) if self.has_template else None
        markers = self._template.role_markers if self._template else set()
        self._special = any_of((self._encoder.special | markers) - {THINK, END_THINK})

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
        limit = min(max_new_tokens, self.context_length - len(prompt)) if self.context_length else max_new_tokens
        sampling = {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": 0}
        options = (sampling if temperature else {"do_sample": False}) | {"max_new_tokens": limit}
        # Decoded after the prompt's last tokens, since some tokenizers drop the space that starts a text.
        tokens = prompt[-4:]
        said = len(self._decode(tokens).rstrip("\ufffd"))
        for token in self._generate(prompt, options):
            if token in self.stop_token_ids:
                break
            tokens.append(token)
            if piece := self._decode(tokens).rstrip("\ufffd")[said:]:  # a character can span several tokens
                said += len(piece)
                yield piece
        else:
            reason = "max_new_tokens" if limit == max_new_tokens else "the end of the model's context"
            notify(f"The answer was cut at {limit:,} tokens by {reason}.")
        if rest := self._decode(tokens)[said:]:
            yield rest

    def encode(self, messages: Messages) -> list[int]:
        """The prompt's tokens, as training makes them. A model with no template continues the last message."""
        try:
            if self._template is None:
                return self._encoder.opening + self._encoder.encode(messages[-1]["content"])
            turns = [{"role": message["role"], "content": self._as_text(message["content"])} for message in messages]
            return self._encoder.encode(self._template.render(self._template.adapt(turns), prompt=True))
        except (BadRow, Dropped) as fault:
            raise InputError(
                f"This conversation cannot be used: {str(fault).partition(f': {OTHER_TEMPLATE}')[0]}."
            ) from None

    def _as_text(self, content: str) -> str:
        """A special token that a message spells out stays text."""
        return self._special.sub(lambda found: f"{found[0][0]}{BREAK}{found[0][1:]}", content)

    def _fitted_prompt(self, messages: Messages, max_new_tokens: int, notify: Callable[[str], None]) -> list[int]:
        """Leave out the oldest exchanges until there is room to answer."""
        if not messages or not messages[-1]["content"]:
            raise InputError("The message is empty.")
        kept, prompt = list(messages), self.encode(messages)
        if not self.context_length:
            return prompt
        while len(prompt) + min(max_new_tokens, self.context_length // 4) > self.context_length:
            questions = [index for index, message in enumerate(kept) if message["role"] == "user"]
            if len(questions) < 2:
                break
            del kept[questions[0] : questions[1]]
            prompt = self.encode(kept)
        if len(prompt) >= self.context_length:
            raise InputError(f"The message has {len(prompt):,} tokens; the model's context is {self.context_length:,}.")
        if len(kept) < len(messages):
            notify(f"The oldest {len(messages) - len(kept)} messages no longer fit in the model's context.")
        return prompt

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _generate(self, prompt: list[int], options: dict[str, Any]) -> Iterator[int]:
        """`generate` knows every model's cache but cannot yield, so it runs in a thread."""
        import torch

        tokens: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
        abandoned = threading.Event()

        def after_each_token(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            tokens.put(int(ids[0, -1]))
            return torch.tensor([abandoned.is_set()], device=ids.device)

        def work() -> None:
            try:
                ids = torch.tensor([prompt], device=self.model.device)
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
                plain = {"num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
                with self._one_at_a_time, console.quiet_libraries():
                    self.model.generate(**inputs, **plain, **options, stopping_criteria=[after_each_token])
                tokens.put(None)
            except Exception as error:
                tokens.put(error)

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            while (token := tokens.get()) is not None:
                if isinstance(token, Exception):
                    raise RunError(f"The model could not answer: {first_line(token)}") from token
                yield token
        finally:
            abandoned.set()
            worker.join()


def check_sampling(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}.")
    if not 0 <= temperature < float("inf"):
        raise InputError(f"temperature must be 0 or more; got {temperature}.")
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1; got {top_p}.")


def _placement(device: str | None) -> tuple[str, str]:
    import torch

    from truetune.model.precision import choose_precision

    device = device or ("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except Exception as error:  # an AssertionError, where torch was built without that device
        raise InputError(f"device {device!r} cannot be used: {first_line(error)}") from None
    return device, "fp32" if device == "cpu" else choose_precision(None, torch.device(device))
