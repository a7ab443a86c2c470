"""OpenAI's routes for chats, completions and models."""

import asyncio
import ipaddress
import json
import secrets
import socket
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from truetune import console
from truetune.data.rendering.chat_templates import install_template
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas import rows
from truetune.data.schemas.messages import read_messages, read_tools
from truetune.errors import InputError, RunError
from truetune.inference.sampling import Key, Prompt, Sampling
from truetune.inference.serving.batcher import Batcher, Job, Token
from truetune.inference.serving.choices import ChatChoice, Json, TextChoice
from truetune.inference.serving.requests import MOST_CHOICES, ChatRequest, Request, TextRequest, read_request
from truetune.inference.tool_calls import ResponseParser

if TYPE_CHECKING:
    from truetune.inference.chat import Chat

KEY_VARIABLE = "TRUETUNE_API_KEY"
_LARGEST_BODY = 16 << 20
Handler = Callable[[HttpRequest], Awaitable[Response]]


def listen(host: str, port: int, key: str | None) -> socket.socket:
    if not key and not _is_loopback(host):
        raise InputError(
            f"Other computers could reach {host}, so it needs a key. Set {KEY_VARIABLE} in the environment."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port.") from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Server:
    def __init__(self, chat: "Chat", name: str, key: str | None, default_length: int, max_rows: int | None) -> None:
        from truetune.inference.sampler import Sampler

        self._name, self._key, self._default_length, self._tokenizer = name, key, default_length, chat.tokenizer
        if not chat.has_template:
            console.notice("This is not a chat model, so it continues a chat's messages as plain text.")
            install_template(chat.tokenizer, "raw")
        vocabulary = chat.model.config.get_text_config(decoder=True).vocab_size
        prompting = replace(chat.prompting, system_prompt=chat.system_prompt, is_chat=True)
        self._encoder = RowEncoder(prompting, vocabulary=vocabulary, context=chat.context_length)
        self._parser, self._started = ResponseParser(self._encoder.template), int(time.time())
        sampler = Sampler(chat.model, [*chat.stop_token_ids, *self._encoder.stop_token_ids], max_rows)
        sampler.say_if_slow()
        self._batcher = Batcher(sampler)
        routes = [
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
            Route("/v1/completions", self._guarded(self._text), methods=["POST"]),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._models)),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
        options: dict[str, Any] = {"log_level": "critical", "timeout_graceful_shutdown": 1, "server_header": False}
        self.http = uvicorn.Server(uvicorn.Config(app, ws="none", **options))

    def run(self, listener: socket.socket) -> None:
        with self._batcher, console.quiet_libraries():
            self.http.run([listener])

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(http: HttpRequest) -> Response:
            given = http.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
            if self._key and not secrets.compare_digest(given, self._key.encode()):
                raise HTTPException(401, "The API key is wrong or missing.")
            # With no key, a web page could use the browser to reach this machine's loopback.
            if not self._key and ("origin" in http.headers or not _is_loopback(http.url.hostname or "")):
                raise HTTPException(403, f"Web pages and other host names are served only with {KEY_VARIABLE} set.")
            try:
                return await handler(http)
            except InputError as error:
                raise HTTPException(400, str(error)) from None
            except (rows.BadRow, rows.Dropped) as fault:
                cause = "it is one " * isinstance(fault, rows.Dropped) + str(fault)
                raise HTTPException(400, f"This request cannot be used: {cause}.") from None
            except RunError as error:
                raise HTTPException(500, str(error)) from None

        return guarded

    async def _models(self, http: HttpRequest) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "truetune"}
        if http.path_params.get("name", self._name) != self._name:
            raise HTTPException(404, f"The only model here is {self._name}.")
        return _json(model if http.path_params else {"object": "list", "data": [model]})

    async def _chat(self, http: HttpRequest) -> Response:
        request: ChatRequest = read_request(ChatRequest, await _body(http))
        messages = read_messages(request.messages, "messages")
        if messages[-1]["role"] == "assistant":
            raise InputError("The last message is the assistant's, and an answer that has begun cannot be continued.")
        tools = read_tools(request.tools) if request.tool_choice == "auto" else None
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        ids = self._encoder.chat_prompt(request.messages, tools, effort | request.chat_template_kwargs).ids
        if tools and not self._parser.reads_calls:
            raise InputError("tools: this model's chat template writes calls in a form that truetune cannot read.")
        make = partial(ChatChoice, parser=self._parser, tools=tools, prompt_end=self._tokenizer.decode(ids[-8:]))
        length = request.max_completion_tokens or request.max_tokens or self._default_length
        return await self._answer(http, request, [ids], length, make, request.logprobs)

    async def _text(self, http: HttpRequest) -> Response:
        request: TextRequest = read_request(TextRequest, await _body(http))
        given: Any = request.prompt
        given = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(given) * request.n > MOST_CHOICES:
            raise InputError(f"A request can ask for {MOST_CHOICES:,} completions at most.")
        questions = [rows.Document(each) if isinstance(each, str) else rows.Tokens(each, None) for each in given]
        prompts = [self._encoder.prompt(question).ids for question in questions]
        return await self._answer(http, request, prompts, request.max_tokens, TextChoice, request.logprobs is not None)

    async def _answer(
        self,
        http: HttpRequest,
        request: Request,
        prompts: list[list[int]],
        length: int,
        make: Callable[..., TextChoice],
        logprobs: bool,
    ) -> Response:
        top_p, top_k = (request.top_p, max(request.top_k, 0)) if request.top_p else (1, 1)  # 0 keeps the likeliest
        sampling = Sampling(length, request.temperature, top_p, top_k)
        seed = secrets.randbits(62) if request.seed is None else request.seed
        asked = [Prompt(ids, request.n, Key(seed, 1, row)) for row, ids in enumerate(prompts, 1)]
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        choices = [
            make(at, self._tokenizer, prompts[at // request.n], stops, logprobs) for at in range(len(asked) * request.n)
        ]
        is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion"
        head = {"id": f"{'chat' * is_chat}cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        head["model"] = self._name

        def usage() -> Json:
            read, written = sum(map(len, prompts)), sum(len(choice.tokens) for choice in choices)
            return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

        async def events() -> AsyncIterator[str]:
            try:
                async with aclosing(self._pieces(asked, sampling, choices)) as pieces:
                    async for piece in pieces:
                        yield _event(head | {"choices": [piece]})
            except RunError as error:
                yield _event(_error(500, str(error)))
                return
            if request.stream_options.include_usage:
                yield _event(head | {"choices": []} | usage())
            yield "data: [DONE]\n\n"

        if request.stream:
            return StreamingResponse(events(), media_type="text/event-stream")
        async with aclosing(self._pieces(asked, sampling, choices)) as pieces:
            async for _ in pieces:
                if await http.is_disconnected():
                    return Response(status_code=499)
        return _json(head | {"choices": [choice.whole() for choice in choices]} | usage())

    async def _pieces(
        self, prompts: list[Prompt], sampling: Sampling, choices: list[TextChoice]
    ) -> AsyncGenerator[Json, None]:
        """Closing this frees the request's rows."""
        tokens, loop = asyncio.Queue[Token | RunError](), asyncio.get_running_loop()

        def emit(token: Token | RunError) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(tokens.put_nowait, token)

        self._batcher.submit(job := Job(prompts, sampling, emit))
        try:
            while not all(choice.finish_reason for choice in choices):
                if isinstance(token := await tokens.get(), RunError):
                    raise token
                if not (choice := choices[token.choice]).finish_reason:
                    yield choice.add(token)
                    if choice.finish_reason:
                        self._batcher.cancel(job, token.choice)
        finally:
            self._batcher.cancel(job)


async def _body(http: HttpRequest) -> Any:
    body = bytearray()
    async for chunk in http.stream():
        if len(body := body + chunk) > _LARGEST_BODY:
            raise HTTPException(413, f"A request can have {_LARGEST_BODY >> 20} MiB at most.")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise InputError("The body is not JSON.") from None


def _json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _error(status: int, message: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _refusal(_: HttpRequest, error: Any) -> Response:
    return _json(_error(error.status_code, error.detail), error.status_code)
