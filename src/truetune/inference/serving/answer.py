"""The answer to one request: its choices, fed by a writer, as one body or as a stream of events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Protocol

from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from torch import Tensor

from truetune.endpoint import Json
from truetune.errors import InputError, RunError, TruetuneError
from truetune.inference.draw import draw, seed_of
from truetune.inference.sampling import Prompt, Rollout, TokenScore
from truetune.inference.serving.batcher import Job, Token
from truetune.inference.serving.choices import Choice, TextChoice
from truetune.inference.serving.logprobs import Scored
from truetune.inference.serving.reader import Asked
from truetune.inference.serving.requests import ChatRequest, Request
from truetune.inference.steering import Steering

_CLIENT_HAS_LEFT = 499


class Writer(Protocol):
    """What samples for a request: the served model, or a rollout of a run that records what is sampled."""

    def respelled(self, prompt: Prompt) -> Prompt:
        """Return the prompt to sample from, which has the same text."""

    def submit(self, job: Job) -> None:
        """Start a job, whose `emit` gets each token."""

    def cancel(self, job: Job, number: int | None = None) -> None:
        """End one of a job's completions, or all."""

    def finished(self, job: Job, choices: Sequence[Choice]) -> None:
        """Hear what a job's client gets, before the last of it is sent."""

    def score(self, ids: Sequence[int], alternatives: int) -> Future[tuple[list[TokenScore], Tensor]]:
        """Start `score_prompt`, or raise an `InputError`."""


class Answer:
    """Collects the tokens of one request's choices."""

    def __init__(self, asked: Asked, model: str, writer: Writer) -> None:
        self._asked = replace(asked, prompts=[writer.respelled(prompt) for prompt in asked.prompts])
        for number, choice in enumerate(asked.choices):
            choice.prompt = self._asked.prompts[number // asked.request.n].ids
        self._request = asked.request
        self._choices = asked.choices
        self._writer = writer
        self._head = _head(asked.request, model)
        self._prompt_scores: list[Scored] = []

    async def response(self, http: HttpRequest) -> Response:
        if self._request.stream:
            return StreamingResponse(self._events(), media_type="text/event-stream")
        async with aclosing(self._pieces()) as pieces:
            async for _ in pieces:
                if await http.is_disconnected():
                    return Response(status_code=_CLIENT_HAS_LEFT)
        return await asyncio.to_thread(lambda: json_response(self._whole()))  # many log-probs take a while to word

    def _whole(self) -> Json:
        choices = [choice.whole() for choice in self._choices]
        body = self._head | {"choices": choices, "usage": self._usage()} | self._chat_prompt_ids()
        if self._request.prompt_logprobs is not None:
            scores = [self._asked.logprobs.of_prompt(scored) for scored in self._prompt_scores]
            if isinstance(self._request, ChatRequest):
                return body | {"prompt_logprobs": scores[0]}
            for at, choice in enumerate(choices):
                choice["prompt_logprobs"] = scores[at // self._request.n]
        return body

    def _chat_prompt_ids(self) -> Json:
        if self._request.return_token_ids and isinstance(self._request, ChatRequest):
            return {"prompt_token_ids": list(self._asked.prompts[0].ids)}
        return {}

    async def _events(self) -> AsyncIterator[str]:
        first = self._chat_prompt_ids()
        try:
            async with aclosing(self._pieces()) as pieces:
                async for piece in pieces:
                    if piece:
                        yield _event(self._head | {"choices": [piece]} | first)
                        first = {}
        except TruetuneError as error:
            yield _event(error_body(400 if isinstance(error, InputError) else 500, str(error)))
            return
        if self._request.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncGenerator[Json | None, None]:
        """Yield each piece of the answer, or None where work was done that gives none."""
        for number, prompt in enumerate(self._asked.prompts):
            for piece in await self._read_prompt(prompt, self._choices[number * prompt.count :][: prompt.count]):
                yield piece
        if not all(choice.finish_reason for choice in self._choices):
            async with aclosing(self._written()) as pieces:
                async for piece in pieces:
                    yield piece

    async def _read_prompt(self, prompt: Prompt, choices: Sequence[Choice]) -> list[Json | None]:
        """Score and echo a prompt. A lone new token is drawn from the same pass, as evaluations ask for one."""
        asked = self._asked
        scored: Scored = ()
        logits = None
        if asked.prompt_alternatives is not None:
            scores, logits = await asyncio.wrap_future(self._writer.score(prompt.ids, asked.prompt_alternatives))
            scored = list(zip(prompt.ids, [None, *scores], strict=True))
            self._prompt_scores.append(scored)
        pieces: list[Json | None] = []
        for index, choice in enumerate(choices):
            if not asked.writes:
                choice.finish_reason = "length"
            pieces.append(choice.open(scored) if isinstance(choice, TextChoice) else None)
            if asked.writes and logits is not None and asked.sampling.max_completion_length == 1:
                rollout = Rollout(prompt, index, asked.sampling, 1, seed_of(prompt.key, index))
                rollout.done = rollout.append(draw(logits[None], [rollout])[0], frozenset())
                pieces.append(self._add(Token.newest(choice.index, rollout)))
        return pieces

    async def _written(self) -> AsyncGenerator[Json, None]:
        """Yield each token's piece. Closing this frees the request's rows."""
        tokens = asyncio.Queue[Token | RunError]()
        loop = asyncio.get_running_loop()

        def emit(token: Token | RunError) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(tokens.put_nowait, token)

        job = Job(self._asked.prompts, self._asked.sampling, emit)
        self._writer.submit(job)
        unfinished = len(self._choices)
        try:
            while unfinished:
                token = await tokens.get()
                if isinstance(token, RunError):
                    raise token
                choice = self._choices[token.choice]
                if choice.finish_reason:
                    continue
                piece = self._add(token)
                if choice.finish_reason:
                    unfinished -= 1
                    self._writer.cancel(job, token.choice)
                if not unfinished:
                    self._writer.finished(job, self._choices)
                yield piece
                await asyncio.sleep(0)  # a backlog of tokens must not hold up other clients
        finally:
            self._writer.cancel(job)

    def _add(self, token: Token) -> Json:
        prompt, index = divmod(token.choice, self._request.n)
        guide = self._asked.prompts[prompt].guides.get(index)
        if isinstance(guide, Steering) and guide.failure:
            raise InputError(f"The answer could not be finished as the request asks: {guide.failure}.")
        return self._choices[token.choice].add(token)

    def _usage(self) -> Json:
        read = sum(len(prompt.ids) for prompt in self._asked.prompts)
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
        kind = "chat.completion"
        if request.stream:
            kind = "chat.completion.chunk"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
