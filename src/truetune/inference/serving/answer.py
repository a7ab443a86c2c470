"""The answer to one request: its choices, fed by the batcher, as one body or as a stream of events."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress

from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from truetune.errors import RunError
from truetune.inference.sampling import Key, Prompt
from truetune.inference.serving.batcher import Batcher, Job, Token
from truetune.inference.serving.choices import Json, TextChoice
from truetune.inference.serving.requests import ChatRequest, Request

MakeChoice = Callable[[int, Sequence[int]], TextChoice]  # from its index and its prompt
_CLIENT_HAS_LEFT = 499


class Answer:
    """Collects the tokens of one request's choices."""

    def __init__(
        self, request: Request, model: str, prompts: list[list[int]], max_tokens: int, make_choice: MakeChoice
    ) -> None:
        self._request = request
        self._sampling = request.sampling(max_tokens)
        seed = secrets.randbits(62) if request.seed is None else request.seed
        self._prompts = [Prompt(ids, request.n, Key(seed, 1, row)) for row, ids in enumerate(prompts, 1)]
        self._choices = [make_choice(at, prompts[at // request.n]) for at in range(len(prompts) * request.n)]
        self._head = _head(request, model)

    async def response(self, http: HttpRequest, batcher: Batcher) -> Response:
        if self._request.stream:
            return StreamingResponse(self._events(batcher), media_type="text/event-stream")
        async with aclosing(self._pieces(batcher)) as pieces:
            async for _ in pieces:
                if await http.is_disconnected():
                    return Response(status_code=_CLIENT_HAS_LEFT)
        choices = [choice.whole() for choice in self._choices]
        return json_response(self._head | {"choices": choices, "usage": self._usage()})

    async def _events(self, batcher: Batcher) -> AsyncIterator[str]:
        try:
            async with aclosing(self._pieces(batcher)) as pieces:
                async for piece in pieces:
                    yield _event(self._head | {"choices": [piece]})
        except RunError as error:
            yield _event(error_body(500, str(error)))
            return
        if self._request.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _pieces(self, batcher: Batcher) -> AsyncGenerator[Json, None]:
        """Yield each token's piece. Closing this frees the request's rows."""
        tokens = asyncio.Queue[Token | RunError]()
        loop = asyncio.get_running_loop()

        def emit(token: Token | RunError) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(tokens.put_nowait, token)

        job = Job(self._prompts, self._sampling, emit)
        batcher.submit(job)
        unfinished = len(self._choices)
        try:
            while unfinished:
                token = await tokens.get()
                if isinstance(token, RunError):
                    raise token
                choice = self._choices[token.choice]
                if choice.finish_reason:
                    continue
                yield choice.add(token)
                if choice.finish_reason:
                    unfinished -= 1
                    batcher.cancel(job, token.choice)
                await asyncio.sleep(0)  # a backlog of tokens must not hold up other clients
        finally:
            batcher.cancel(job)

    def _usage(self) -> Json:
        read = sum(len(prompt.ids) for prompt in self._prompts)
        written = sum(len(choice.tokens) for choice in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def json_response(value: Json, status: int = 200) -> Response:
    """Return a value as an HTTP response."""
    return Response(json.dumps(value), status, media_type="application/json")


def error_body(status: int, message: str) -> Json:
    """Return an error in OpenAI's form."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _head(request: Request, model: str) -> Json:
    prefix = "cmpl"
    kind = "text_completion"
    if isinstance(request, ChatRequest):
        prefix = "chatcmpl"
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
