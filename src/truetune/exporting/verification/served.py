"""The model behind an endpoint: what it makes of a prompt, and what it answers, with all that its engine will tell."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from transformers import PreTrainedTokenizerBase

from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Message
from truetune.endpoint import Endpoint, EndpointError, Json, is_loopback
from truetune.errors import InputError, RunError
from truetune.inference.serving.logprobs import TokenBytes

LLAMA_CPP = "llama.cpp"
OLLAMA = "Ollama"
VLLM = "vLLM"
TRUETUNE = "truetune serve"
UNKNOWN = "a server"

_OWNERS = {"llamacpp": LLAMA_CPP, "vllm": VLLM, "truetune": TRUETUNE}
_ALTERNATIVES = 5
_TEXT_SCORES = ("tokens", "token_logprobs", "top_logprobs")
_BITS_OF_SCALES = 0.5  # that a GGUF spends on each weight, beside its own


@dataclass(frozen=True)
class SeenPrompt:
    """What an endpoint has told of a prompt. `text` may lack a BOS that the engine adds afterwards."""

    count: int | None
    ids: list[int] | None = None
    text: str | None = None


@dataclass(frozen=True)
class ScoredToken:
    """A token of an answer, if it can be told which, and the likeliest tokens in its place with their log-probs."""

    id: int | None
    log_prob: float
    likeliest: dict[int, float]


@dataclass(frozen=True)
class Reply:
    """An endpoint's answer.

    Attributes:
        message: In truetune's form, with each call's arguments as an object.
        finished: Whether the endpoint ended it before the limit.
        length: The number of tokens that it says it wrote.
        scored: The tokens that it gave log-probs for. Engines leave out some that a parser holds back.
    """

    message: Message
    finished: bool
    length: int | None
    scored: list[ScoredToken]


class ServedModel:
    """One model of an endpoint.

    Attributes:
        engine: What serves it: one of this module's names, or `UNKNOWN`.
        name: Its name there.
    """

    def __init__(self, endpoint: Endpoint, name: str | None, tokenizer: PreTrainedTokenizerBase) -> None:
        self._endpoint = endpoint
        self._tokenizer = tokenizer
        self._asks_for_log_probs = True
        try:
            self._listing = endpoint.model(name, "model")
        except EndpointError as error:  # no such endpoint is bad input, and not a difference
            raise InputError.from_notice(error.notice) from None
        self.name = str(self._listing["id"])
        self.engine = _OWNERS.get(str(self._listing.get("owned_by")), UNKNOWN)
        self._details: Json = {}
        if self.engine == UNKNOWN:
            with suppress(EndpointError):
                self._details = endpoint.post("/api/show", {"model": self.name}).get("details") or {}
            if "quantization_level" in self._details:
                self.engine = OLLAMA

    def __str__(self) -> str:
        return f"{self.engine} at {self._endpoint.url}, with the model {self.name}"

    def number_type(self) -> str | float | None:
        """Return the type of the weights, by name or as bits a weight, if the engine tells."""
        if self.engine == OLLAMA:
            return str(self._details["quantization_level"]).lower()
        sizes = self._listing.get("meta") or {}
        if self.engine == LLAMA_CPP and sizes.get("n_params") and sizes.get("size"):
            return 8 * sizes["size"] / sizes["n_params"] - _BITS_OF_SCALES
        return None

    def local_folder(self) -> Path | None:
        """Return the model's folder, where the server is on this machine and names one."""
        folder = Path(str(self._listing.get("root") or self.name))
        with suppress(OSError, ValueError):
            if is_loopback(urlsplit(self._endpoint.url).hostname or "") and folder.is_dir():
                return folder
        return None

    def prompt(self, body: Json) -> SeenPrompt:
        """Ask for one token, and return what can be learned of the prompt that the model was given."""
        try:
            answer = self._complete(body | {"max_tokens": 1})
        except EndpointError as error:
            if not error.is_garbled_answer:
                raise
            answer = {"choices": [{}]}
        count = (answer.get("usage") or {}).get("prompt_tokens") or None
        ids = answer.get("prompt_token_ids") or _choice(answer).get("prompt_token_ids")
        if self.engine == LLAMA_CPP:
            with suppress(EndpointError, KeyError):  # a proxy may pass on OpenAI's routes only
                text = body.get("prompt") or self._endpoint.post("/apply-template", body)["prompt"]
                ids = self._endpoint.post("/tokenize", {"content": text, "add_special": True})["tokens"]
        if ids and count in (None, len(ids)):
            return SeenPrompt(len(ids), ids=ids)
        if self.engine == OLLAMA and "messages" in body:
            rendered = self._complete(body | {"_debug_render_only": True}).get("_debug_info") or {}
            return SeenPrompt(count, text=rendered.get("rendered_template"))
        return SeenPrompt(count)

    def reply(self, body: Json) -> Reply | None:
        """Ask for the likeliest answer, with log-probs unless the endpoint refuses them. None if it was garbled."""
        try:
            return self._reply(body)
        except EndpointError as error:
            if not error.is_garbled_answer:
                raise
        return None

    def _reply(self, body: Json) -> Reply:
        if self._asks_for_log_probs:
            wanted = {"logprobs": True, "top_logprobs": _ALTERNATIVES}
            try:
                return self._read(
                    self._complete(body | (wanted if "messages" in body else {"logprobs": _ALTERNATIVES}))
                )
            except EndpointError as error:
                if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                    raise
        reply = self._read(self._complete(body))
        self._asks_for_log_probs = False
        return reply

    def _complete(self, body: Json) -> Json:
        body = {"model": self.name, "temperature": 0, **body}
        if self.engine in (VLLM, TRUETUNE):
            body["return_token_ids"] = True
        if self.engine == LLAMA_CPP:
            body["cache_prompt"] = False  # with a recurrent model, some versions crash on a prompt that they hold whole
        return self._endpoint.post("chat/completions" if "messages" in body else "completions", body)

    def _read(self, answer: Json) -> Reply:
        choice = _choice(answer)
        try:
            message = _message(choice.get("message") or {"content": choice.get("text")})
            scored = self._scored(choice)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise RunError(f"{self._endpoint.url} gave an answer that is not in OpenAI's form.") from None
        length = (answer.get("usage") or {}).get("completion_tokens")
        return Reply(message, choice.get("finish_reason") != "length", length, scored)

    def _scored(self, choice: Json) -> list[ScoredToken]:
        given = choice.get("logprobs") or {}
        entries = given.get("content") or [
            {"token": token, "logprob": own, "top_logprobs": [{"token": key, "logprob": top[key]} for key in top or ()]}
            for token, own, top in zip(*(given.get(key) or () for key in _TEXT_SCORES), strict=False)
        ]
        ids: Sequence[int | None] = choice.get("token_ids") or ()
        if len(ids) != len(entries):
            ids = [self._id(entry) for entry in entries]
        scored = []
        for token, entry in zip(ids, entries, strict=True):
            alternatives = [(self._id(each), each["logprob"]) for each in entry.get("top_logprobs") or ()]
            likeliest = {
                id: float(value) for id, value in reversed(alternatives) if id is not None and value is not None
            }
            scored.append(ScoredToken(token, float(entry["logprob"]), likeliest))
        return scored

    def _id(self, entry: Json) -> int | None:
        if isinstance(entry.get("id"), int):
            if 0 <= entry["id"] < len(self._tokenizer):
                return entry["id"]
            return None
        return self._ids_by_bytes.get(bytes(entry.get("bytes") or ()) or entry["token"].encode(errors="replace"))

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, int]:
        """Where a lone byte's token and an ordinary one are alike, models write the ordinary one."""
        token_bytes = TokenBytes(self._tokenizer)
        vocabulary = self._tokenizer.get_vocab()
        pieces = sorted(vocabulary, key=lambda piece: not piece.startswith("<0x"))
        found = {token_bytes.of(vocabulary[piece]): vocabulary[piece] for piece in pieces}
        return {key: id for key, id in found.items() if key and "\ufffd".encode() not in key}


def _choice(answer: Json) -> Json:
    choices = answer.get("choices")
    if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict):
        raise RunError("The endpoint's answer has no choices. Is it an OpenAI-compatible server?")
    return choices[0]


def _message(given: Json) -> Message:
    message = said("assistant", given.get("content") or "")
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = []
    for call in given.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        with suppress(ValueError, TypeError):  # they were cut short, or came as an object
            arguments = json.loads(arguments)
        calls.append({"type": "function", "function": {"name": call["function"]["name"], "arguments": arguments}})
    if calls:
        message["tool_calls"] = calls
    return message
