"""The server that agents call: the routes of `truetune serve`, on loopback, at a path for each rollout."""

import asyncio
import os
import secrets
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.routing import Mount

from truetune.data.row_encoder import RowEncoder
from truetune.inference.sampling import Sampling
from truetune.inference.serving.reader import RequestReader, SomeRequest
from truetune.inference.serving.server import Api, bearer_key
from truetune.listening import http_server, open_socket, url_of
from truetune.notices import notice
from truetune.rl.rewards.agent_programs import Connection
from truetune.rl.rollouts.agents.session import Session
from truetune.rl.rollouts.threads import RolloutLoop

_HOST = "127.0.0.1"
_SECONDS_TO_STOP = 10
_OPEN_FILES = 10240  # macOS allows no more
# Other fields that would make the samples differ from the model's, with the values that change nothing.
_NEUTRAL: dict[str, object] = {
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "min_tokens": 0,
    "seed": None,
}


class AgentEndpoint:
    """Serves the rollouts of one rank.

    Args:
        encoder: The run's, whose prompting the requests get.
        stop_token_ids: Those that end an answer.
        context: The model's number of positions.
        sampling: The run's, which wins over a request's.
        model: The model's name in answers.
        loop: The event loop that it runs on.
    """

    def __init__(
        self,
        encoder: RowEncoder,
        stop_token_ids: Iterable[int],
        context: int | None,
        sampling: Sampling,
        model: str,
        loop: RolloutLoop,
    ) -> None:
        # A tokenizer serves one thread at a time, and training may need the run's own meanwhile.
        prompting = replace(encoder.prompting, tokenizer=deepcopy(encoder.tokenizer), is_chat=True)
        own_encoder = RowEncoder(prompting, vocabulary=encoder.vocabulary, context=context)
        self.text = own_encoder.text
        self._model = model
        self._sessions: dict[str, tuple[Session, str | None]] = {}  # by path, each with the key that it asks for
        api = Api(_RunsSampling(own_encoder, stop_token_ids, sampling), model, self._session_for)
        self._http = http_server(Starlette(routes=[Mount("/rollouts/{rollout}", api.app)]))
        _allow_many_connections()
        _bypass_proxies()
        self._listener = open_socket(_HOST, [0])
        self._serving = loop.start(self._http.serve([self._listener]))
        self._url = url_of(_HOST, self._listener)

    @contextmanager
    def connected(self, session: Session, asks_key: bool) -> Iterator[Connection]:
        """Serve a rollout inside the block. Its path is as secret as its key, for an agent that takes no key."""
        path = secrets.token_hex(16)
        key = f"sk-{secrets.token_hex(16)}"
        self._sessions[path] = (session, key if asks_key else None)
        try:
            yield Connection(f"{self._url}/rollouts/{path}/v1", key, self._model)
        finally:
            del self._sessions[path]
            session.close()

    def close(self) -> None:
        self._http.should_exit = True
        with suppress(TimeoutError, asyncio.CancelledError):
            self._serving.result(_SECONDS_TO_STOP)
        self._listener.close()

    def _session_for(self, http: HttpRequest) -> Session:
        session, key = self._sessions.get(http.path_params["rollout"], (None, None))
        if session is None:
            raise HTTPException(401, "This rollout has ended.")
        if key and not secrets.compare_digest(bearer_key(http), key.encode()):
            raise HTTPException(401, "The API key is not this rollout's.")
        return session


class _RunsSampling(RequestReader):
    """Reads requests less their own way of sampling: the gradient is right only for samples of the run's.

    It takes nothing that `truetune serve` would refuse, so an agent that trains is also served.
    """

    def __init__(self, encoder: RowEncoder, stop_token_ids: Iterable[int], sampling: Sampling) -> None:
        super().__init__(encoder, stop_token_ids, sampling.max_completion_length)
        self._runs = _NEUTRAL | {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}

    def _request(self, kind: type[SomeRequest], body: object) -> SomeRequest:
        request = super()._request(kind, body)
        request.sampling(max_tokens=1)  # which checks its temperature and top_p
        given = request.model_dump(exclude_unset=True, include=set(self._runs))
        overruled = [name for name, value in self._runs.items() if given.get(name, value) != value]
        if overruled:
            notice(
                "agent_sampling_overruled",
                f"The agent's {', '.join(overruled)} is not used: rollouts are sampled as the run's settings say.",
                settings=["temperature", "top_p", "top_k"],
            )
        return request.model_copy(update={name: kind.model_fields[name].default for name in given})


def _allow_many_connections() -> None:
    """Each running agent takes a few file descriptors, and the usual limit is 1,024 or less."""
    if os.name != "posix":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY:
        wanted = _OPEN_FILES
    else:
        wanted = min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _bypass_proxies() -> None:
    """OpenAI's client would send even a request for loopback to the environment's proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*" and _HOST not in exempt.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{_HOST}".lstrip(",")))
