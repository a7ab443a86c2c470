"""OpenAI's routes for chats, completions and models."""

import asyncio
import ipaddress
import json
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from truetune import console
from truetune.data.rendering.chat_templates import install_template
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import read_messages, read_tools
from truetune.data.schemas.rows import BadRow, Document, Dropped, Tokens
from truetune.errors import InputError, RunError
from truetune.inference.loaded_model import LoadedModel
from truetune.inference.reasoning import prompt_end
from truetune.inference.sampler import Sampler
from truetune.inference.serving.answer import Answer, error_body, json_response
from truetune.inference.serving.batcher import Batcher
from truetune.inference.serving.choices import ChatChoice, TextChoice
from truetune.inference.serving.requests import LARGEST_BODY, ChatRequest, TextRequest, read_request
from truetune.inference.tool_calls import ResponseParser
from truetune.notices import notice

KEY_VARIABLE = "TRUETUNE_API_KEY"
Handler = Callable[[HttpRequest], Awaitable[Response]]


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Open the server's socket. Any address but loopback needs a key."""
    if not key and not _is_loopback(host):
        raise InputError(
            f"Other computers could reach {host}, so it needs a key. Set {KEY_VARIABLE} in the environment."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host} port {port}: {cause}.", remedy="Choose another --port.") from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Server:
    """Serves one model under `name`. `default_length` is the `max_tokens` of a chat that gives none."""

    def __init__(
        self, model: LoadedModel, name: str, key: str | None, default_length: int, max_rows: int | None
    ) -> None:
        self._name = name
        self._key = key
        self._default_length = default_length
        self._tokenizer = model.tokenizer
        self._started = int(time.time())
        if not model.has_template:
            notice("not_a_chat_model", "This is not a chat model, so it continues a chat's messages as plain text.")
            install_template(model.tokenizer, "raw")
        prompting = replace(model.prompting, is_chat=True)
        self._encoder = RowEncoder(prompting, vocabulary=model.vocabulary, context=model.context_length)
        self._parser = ResponseParser(self._encoder.template)
        sampler = Sampler(model.model, [*model.stop_token_ids, *self._encoder.stop_token_ids], max_rows)
        sampler.say_if_slow()
        self._batcher = Batcher(sampler)
        # Beside the event loop, which goes on with other clients' answers. The encoder serves one thread at a time.
        self._reading = ThreadPoolExecutor(1)
        routes = [
            Route("/v1/chat/completions", self._guarded(self._answering(self._chat)), methods=["POST"]),
            Route("/v1/completions", self._guarded(self._answering(self._text)), methods=["POST"]),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._models)),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
        config = uvicorn.Config(app, ws="none", log_level="critical", timeout_graceful_shutdown=1, server_header=False)
        self.http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        with self._batcher, self._reading, console.quiet_libraries():
            self.http.run([listener])

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(http: HttpRequest) -> Response:
            self._check_client(http)
            try:
                return await handler(http)
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            except BadRow as error:
                raise HTTPException(400, f"This request cannot be used: {error}.") from None
            except Dropped as error:
                raise HTTPException(400, f"This request cannot be used: it is one {error}.") from None
            except RunError as error:
                raise HTTPException(500, str(error)) from None

        return guarded

    def _check_client(self, http: HttpRequest) -> None:
        given = http.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if self._key and not secrets.compare_digest(given, self._key.encode()):
            raise HTTPException(401, "The API key is wrong or missing.")
        # With no key, a web page could use the browser to reach this machine's loopback.
        if not self._key and ("origin" in http.headers or not _is_loopback(http.url.hostname or "")):
            raise HTTPException(403, f"Web pages and other host names are served only with {KEY_VARIABLE} set.")

    def _answering(self, read: Callable[[object], Answer]) -> Handler:
        async def handler(http: HttpRequest) -> Response:
            body = await _body(http)
            answer = await asyncio.get_running_loop().run_in_executor(self._reading, lambda: read(_parsed(body)))
            return await answer.response(http, self._batcher)

        return handler

    async def _models(self, http: HttpRequest) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "truetune"}
        if not http.path_params:
            return json_response({"object": "list", "data": [model]})
        if http.path_params["name"] != self._name:
            raise HTTPException(404, f"The only model here is {self._name}.")
        return json_response(model)

    def _chat(self, body: object) -> Answer:
        request = read_request(ChatRequest, body)
        max_tokens = request.max_completion_tokens or request.max_tokens or self._default_length
        request.check_size(1, max_tokens)
        if read_messages(request.messages, "messages")[-1]["role"] == "assistant":
            raise InputError("The last message is the assistant's, and an answer that has begun cannot be continued.")
        tools = read_tools(request.tools) if request.tool_choice == "auto" else None
        variables = dict(request.chat_template_kwargs)
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
        ids = self._encoder.chat_prompt(request.messages, tools, variables).ids
        if tools and not self._parser.reads_calls:
            raise InputError("tools: this model's chat template writes calls in a form that truetune cannot read.")
        end = prompt_end(self._tokenizer, ids)

        def make_choice(index: int, prompt: Sequence[int]) -> ChatChoice:
            shared = (index, self._tokenizer, prompt, request.stops, request.logprobs)
            return ChatChoice(*shared, parser=self._parser, tools=tools, prompt_end=end)

        return Answer(request, self._name, [ids], max_tokens, make_choice)

    def _text(self, body: object) -> Answer:
        request = read_request(TextRequest, body)
        request.check_size(len(request.prompts), request.max_tokens)
        questions = [Document(each) if isinstance(each, str) else Tokens(each, None) for each in request.prompts]
        prompts = [self._encoder.prompt(question).ids for question in questions]

        def make_choice(index: int, prompt: Sequence[int]) -> TextChoice:
            return TextChoice(index, self._tokenizer, prompt, request.stops, request.logprobs is not None)

        return Answer(request, self._name, prompts, request.max_tokens, make_choice)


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
