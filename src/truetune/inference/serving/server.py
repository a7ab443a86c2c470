"""OpenAI's routes for chats, completions and models, and vLLM's for tokens."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar, cast

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from torch import Tensor

from truetune import console
from truetune.data.rendering.chat_templates import install_template
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.rows import BadRow, Dropped
from truetune.endpoint import Json, is_loopback
from truetune.errors import InputError, RunError
from truetune.inference.draw import score_prompt
from truetune.inference.loaded_model import LoadedModel, vision_of
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Prompt, TokenScore
from truetune.inference.serving.answer import Answer, Writer, error_body, json_response
from truetune.inference.serving.batcher import Batcher, Job
from truetune.inference.serving.choices import Choice
from truetune.inference.serving.reader import Asked, RequestReader
from truetune.inference.serving.requests import LARGEST_BODY
from truetune.inference.serving.responses import chat_body, event_stream, response_of
from truetune.listening import http_server, open_socket
from truetune.notices import notice

KEY_VARIABLE = "TRUETUNE_API_KEY"
Handler = Callable[[HttpRequest, Writer], Awaitable[Response]]
Read = TypeVar("Read")


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Open the server's socket. Any address but loopback needs a key."""
    if not key and not is_loopback(host):
        raise InputError(
            f"Other computers could reach {host}, so it needs a key. Set {KEY_VARIABLE} in the environment."
        )
    return open_socket(host, [port])


def bearer_key(http: HttpRequest) -> bytes:
    """Return the key that a client has sent. It is empty if there is none."""
    return http.headers.get("authorization", "").partition(" ")[2].encode("latin-1")


class Api:
    """The routes of one model, in `app`.

    Args:
        reader: Turns bodies into prompts.
        name: The model's name in answers.
        writer_for: Returns what samples for a client, or raises an `HTTPException` that refuses it.
    """

    def __init__(self, reader: RequestReader, name: str, writer_for: Callable[[HttpRequest], Writer]) -> None:
        self._reader = reader
        self._name = name
        self._writer_for = writer_for
        self._started = int(time.time())
        # Beside the event loop, which goes on with other clients' answers. The encoder serves one thread at a time.
        self._reading = ThreadPoolExecutor(1)
        routes = [
            self._route("POST", "/v1/chat/completions", self._answering(reader.chat)),
            self._route("POST", "/v1/completions", self._answering(reader.text)),
            self._route("POST", "/v1/responses", self._respond),
            self._route("GET", "/v1/models", self._models),
            self._route("GET", "/v1/models/{name:path}", self._models),
            self._route("POST", "/tokenize", self._converting(reader.tokenize)),
            self._route("POST", "/detokenize", self._converting(reader.detokenize)),
            self._route("GET", "/tokenizer_info", self._tokenizer_info),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def guarded(http: HttpRequest) -> Response:
            writer = self._writer_for(http)
            try:
                return await handler(http, writer)
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            except BadRow as error:
                raise HTTPException(400, f"This request cannot be used: {error}.") from None
            except Dropped as error:
                raise HTTPException(400, f"This request cannot be used: it is one {error}.") from None
            except RunError as error:
                raise HTTPException(500, str(error)) from None

        return Route(path, guarded, methods=[method])

    async def _read(self, http: HttpRequest, read: Callable[[object], Read]) -> Read:
        body = await _body(http)
        return await asyncio.get_running_loop().run_in_executor(self._reading, lambda: read(_parsed(body)))

    def _answering(self, read: Callable[[object], Asked]) -> Handler:
        async def handler(http: HttpRequest, writer: Writer) -> Response:
            return await Answer(await self._read(http, read), self._name, writer).response(http)

        return handler

    async def _respond(self, http: HttpRequest, writer: Writer) -> Response:
        request, asked = await self._read(http, lambda body: (cast(Json, body), self._reader.chat(chat_body(body))))
        chat = await Answer(asked, self._name, writer).response(http)
        if not chat.body:  # the client has left
            return chat
        response = response_of(json.loads(bytes(chat.body)), request)
        if request.get("stream"):
            return Response(event_stream(response), media_type="text/event-stream")
        return json_response(response)

    def _converting(self, convert: Callable[[object], Json]) -> Handler:
        async def handler(http: HttpRequest, _: Writer) -> Response:
            return json_response(await self._read(http, convert))

        return handler

    async def _models(self, http: HttpRequest, _: Writer) -> Response:
        model = {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "truetune",
            "max_model_len": self._reader.encoder.context,
        }
        if not http.path_params:
            return json_response({"object": "list", "data": [model]})
        if http.path_params["name"] != self._name:
            raise HTTPException(404, f"The only model here is {self._name}.")
        return json_response(model)

    async def _tokenizer_info(self, http: HttpRequest, _: Writer) -> Response:
        tokenizer = self._reader.encoder.tokenizer
        names = ("bos_token", "eos_token", "pad_token", "chat_template")
        return json_response({name: getattr(tokenizer, name) for name in names})


class Server:
    """Serves one model under `name`. `default_length` is the `max_tokens` of a chat that gives none."""

    def __init__(
        self, model: LoadedModel, name: str, key: str | None, default_length: int, max_rows: int | None
    ) -> None:
        self._key = key
        if not model.has_template:
            notice("not_a_chat_model", "This is not a chat model, so it continues a chat's messages as plain text.")
            install_template(model.tokenizer, "raw")
        prompting = replace(model.prompting, is_chat=True)
        encoder = RowEncoder(prompting, vocabulary=model.vocabulary, context=model.context_length)
        reader = RequestReader(encoder, model.stop_token_ids, default_length)
        sampler = Sampler(model.model, reader.stop_token_ids, max_rows, vision=vision_of(model.model, model.tokenizer))
        sampler.say_if_slow()
        self._writer = _ModelWriter(sampler)
        self.http = http_server(Api(reader, name, self._writer_for).app)

    def run(self, listener: socket.socket) -> None:
        with self._writer.batcher, console.quiet_libraries():
            self.http.run([listener])

    def _writer_for(self, http: HttpRequest) -> Writer:
        if self._key and not secrets.compare_digest(bearer_key(http), self._key.encode()):
            raise HTTPException(401, "The API key is wrong or missing.")
        # With no key, a web page could use the browser to reach this machine's loopback.
        if not self._key and ("origin" in http.headers or not is_loopback(http.url.hostname or "")):
            raise HTTPException(403, f"Web pages and other host names are served only with {KEY_VARIABLE} set.")
        return self._writer


class _ModelWriter:
    """Samples for all the clients of one model."""

    def __init__(self, sampler: Sampler) -> None:
        self.batcher = Batcher(sampler)
        self._model = sampler.model

    def respelled(self, prompt: Prompt) -> Prompt:
        return prompt

    def submit(self, job: Job) -> None:
        self.batcher.submit(job)

    def cancel(self, job: Job, number: int | None = None) -> None:
        self.batcher.cancel(job, number)

    def finished(self, job: Job, choices: Sequence[Choice]) -> None:
        """Nothing is kept."""

    def score(self, ids: Sequence[int], alternatives: int) -> Future[tuple[list[TokenScore], Tensor]]:
        return self.batcher.between_steps(lambda: score_prompt(self._model, ids, alternatives))


async def _body(http: HttpRequest) -> bytearray:
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, f"A request can have {LARGEST_BODY >> 20} MiB at most.")
    return body


def _parsed(body: bytearray) -> object:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("The body is not JSON.") from None


def _refusal(_: HttpRequest, error: Any) -> Response:
    return json_response(error_body(error.status_code, error.detail), error.status_code)
