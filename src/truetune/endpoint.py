"""The one client for OpenAI-compatible endpoints: judges, teachers, vLLM, `compare` and `verify` all use it."""

import ipaddress
import json
import os
import random
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import urlsplit

from truetune.console import printable
from truetune.errors import InputError, RunError, first_line

Json = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")

_OPENAI = "https://api.openai.com/v1"  # only to tell whom OPENAI_API_KEY is meant for
_PASSING_STATUSES = (408, 429, 502, 503, 504)
_NO_LIST_STATUSES = (403, 404, 405)
_FIRST_PAUSE = 0.5  # seconds; it doubles with each retry
_LONGEST_PAUSE = 60.0
_LONGEST_MESSAGE = 8000  # characters: more than any server's error, and less than a proxy's web page


class EndpointError(RunError):
    """A request failed.

    Attributes:
        status: The HTTP status, or None where no answer came.
        said: The server's own message, whole.
    """

    status: int | None = None
    said: str = ""

    @property
    def is_garbled_answer(self) -> bool:
        """Whether llama.cpp took the request, and then could not read what its model wrote, such as invalid UTF-8."""
        return self.status == HTTPStatus.INTERNAL_SERVER_ERROR and "Failed to parse input" in self.said


class Endpoint:
    """A server that speaks OpenAI's API. It can be used from many threads.

    The key comes from the environment. It is that of `key_variable`, else `NAME_API_KEY` for any `NAME_BASE_URL` that
    has this URL's scheme, host and port. So OPENAI_API_KEY goes to OPENAI_BASE_URL, or to OpenAI, and nowhere else.
    Redirects are not followed.

    Args:
        url: Such as `http://127.0.0.1:8000/v1`. A bare host gets `/v1`.
        setting: The setting or option that gave the URL, for errors.
        key_variable: A variable that holds the key for that setting alone, such as `VLLM_API_KEY`.
        timeout: Seconds that a request has. One that runs out of them is not sent again.
        concurrency: The most requests that are under way at once.
        retries: How often a request is sent again after a lost connection, or a status that says to try later.
        retries_server_errors: Whether it is also sent again after the status 500.

    Examples:
        >>> judge = Endpoint("http://127.0.0.1:8000/v1", "judge_base_url")
        >>> body = {"model": judge.models()[0]["id"], "messages": [{"role": "user", "content": "Hi"}]}
        >>> judge.post("chat/completions", body)["choices"][0]["message"]["content"]
        'Hello!'
    """

    def __init__(
        self,
        url: str,
        setting: str,
        *,
        key_variable: str | None = None,
        timeout: float = 600.0,
        concurrency: int = 16,
        retries: int = 4,
        retries_server_errors: bool = False,
    ) -> None:
        problem = url_problem(url)
        if problem:
            raise InputError(f"{setting} {problem}", settings=[setting])
        self.url = url.rstrip("/")
        if not urlsplit(self.url).path:
            self.url += "/v1"
        self.root = self.url.removesuffix("/v1")
        self._setting = setting
        self._key_variable = key_variable
        self._timeout = timeout
        self._retries = retries
        self._passing = (*_PASSING_STATUSES, 500) if retries_server_errors else _PASSING_STATUSES
        self._slots = threading.Semaphore(concurrency)
        handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
        if is_loopback(urlsplit(url).hostname or ""):
            handlers.append(urllib.request.ProxyHandler({}))
        self._opener = urllib.request.build_opener(*handlers)

    def get(self, route: str) -> Json:
        """Return the JSON object at a route. `models` is under the URL, and `/version` under the server's root."""
        return self._parsed(route, self.send(route))

    def post(self, route: str, body: Mapping[str, object]) -> Json:
        """Send a JSON body to a route, and return the JSON object that comes back."""
        return self._parsed(route, self.send(route, body))

    def post_all(self, route: str, bodies: Iterable[Mapping[str, object]]) -> list[Json]:
        """Send many bodies side by side, and return their answers in order. The first failure is raised."""
        return list(self.map(partial(self.post, route), bodies))

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Call a function that makes requests on each item, side by side, and yield the results in order.

        The first failure is raised. Then, or when the caller stops early, the calls that have not begun are dropped.
        """
        futures = [self.submit(call, item) for item in items]
        try:
            for future in futures:
                yield future.result()
        finally:
            for future in futures:
                future.cancel()

    def submit(self, call: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Run a function that makes requests in the background, as soon as fewer than `concurrency` are running."""
        future: Future[Result] = Future()

        def work() -> None:
            with self._slots:
                if not future.set_running_or_notify_cancel():
                    return
                try:
                    future.set_result(call(*arguments))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # a daemon, so that a stopped run need not wait
        return future

    def models(self) -> list[Json]:
        """Return the models that the server lists, each with an `id`. There is at least one."""
        listed = self.get("models").get("data")
        if not isinstance(listed, list) or not listed or not all(_has_id(model) for model in listed):
            raise InputError(f"{self._setting}: {self.url}/models lists no model.", settings=[self._setting])
        return listed

    def only_model(self, remedy: str) -> Json:
        """Return the one model that the server lists. `remedy` says what to do where it has several."""
        listed = self.models()
        if len(listed) > 1:
            raise InputError(f"{self.url} serves several models: {_names(listed)}.", remedy=remedy)
        return listed[0]

    def model(self, name: str | None, setting: str) -> Json:
        """Return the model that `setting` names, or else the only one. A server that shows no list is believed."""
        if not name:
            return self.only_model(f"Choose one with `{setting}`.")
        try:
            listed = self.models()
        except EndpointError as error:
            if error.status not in _NO_LIST_STATUSES:
                raise
            return {"id": name}
        for model in listed:
            if model["id"] in (name, f"{name}:latest"):  # Ollama adds the tag
                return model
        raise InputError(f"{self.url} has no model {name}. It has {_names(listed)}.", settings=[setting])

    def prompt_log_probs(self, model: str, ids: Sequence[int], alternatives: int = 0) -> list[dict[int, float]]:
        """Have vLLM or `truetune serve` score tokens.

        Returns:
            For each place, the log-probs of its own token and of the likeliest, by id. The first place has none.
        """
        body = {"model": model, "prompt": list(ids), "max_tokens": 1, "prompt_logprobs": alternatives}
        answer = self.post("completions", body)
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            places = answer["choices"][0]["prompt_logprobs"][1:]
            scored = [{int(token): float(entry["logprob"]) for token, entry in place.items()} for place in places]
            if all(token in place for token, place in zip(ids[1:], scored, strict=True)):
                return [{}, *scored]
        text = f"{self.url} does not give the log-probs of a prompt's tokens, as vLLM and truetune serve do."
        raise EndpointError(text, settings=[self._setting], code="endpoint_failed")

    def send(self, route: str, body: Mapping[str, object] | None = None) -> bytes:
        """Make a request, a POST if it has a body, and return the bytes of the answer."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._address(route), data, {"Content-Type": "application/json"})
        request.add_header("User-Agent", "truetune")
        key = self._key()
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        attempt = 0
        while True:
            try:
                with self._opener.open(request, timeout=self._timeout) as response:
                    return bytes(response.read())
            except (OSError, HTTPException) as error:
                if attempt == self._retries or not _may_pass(error, self._passing):
                    raise self._failure(route, error) from None
                time.sleep(_pause(error, attempt))
            attempt += 1

    def _address(self, route: str) -> str:
        if route.startswith("/"):
            return self.root + route
        return f"{self.url}/{route}"

    def _key(self) -> str:
        names = [self._key_variable] if self._key_variable else []
        addresses = {"OPENAI_BASE_URL": _OPENAI, **os.environ}
        for name, address in sorted(addresses.items()):
            if name.endswith("_BASE_URL") and not url_problem(address) and _origin(address) == _origin(self.url):
                names.append(name.removesuffix("BASE_URL") + "API_KEY")
        for name in names:
            key = os.environ.get(name, "").strip()
            if not (key.isascii() and key.isprintable()):  # http.client would quote it in its error
                raise InputError(f"{name} has a character that a key cannot have.")
            if key:
                return key
        return ""

    def _parsed(self, route: str, answer: bytes) -> Json:
        with suppress(ValueError):
            value = json.loads(answer)
            if isinstance(value, dict):
                return value
        text = f"{self._address(route)} did not answer in JSON. Is it an OpenAI-compatible server?"
        raise EndpointError(text, settings=[self._setting], code="endpoint_failed")

    def _failure(self, route: str, error: Exception) -> EndpointError:
        status = None
        said = ""
        problem = f"cannot be reached: {first_line(error)}"
        if isinstance(error, urllib.error.HTTPError):
            status = error.code
            said = self._without_key(_message(error))
            problem = f"answered {status}: {said.rstrip('.')}"
        elif _timed_out(error):
            problem = f"did not answer in {self._timeout:g} seconds"
        text = f"{self._address(route)} {problem}."
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            text += f" {self._key_advice()}"
        failure = EndpointError(text, settings=[self._setting], code="endpoint_failed")
        failure.status = status
        failure.said = said
        return failure

    def _without_key(self, text: str) -> str:
        key = self._key()
        return text.replace(key, "[the key]") if key else text

    def _key_advice(self) -> str:
        if self._key_variable:
            return f"Set {self._key_variable} to its key."
        return f"Set OPENAI_API_KEY to its key, and OPENAI_BASE_URL to {self.url} to say whom that key is for."


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Makes a redirect an error. urllib would drop the body, and ask a host that the user did not name."""

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None


def url_problem(url: str) -> str | None:
    """Return why this is no endpoint's address, as the rest of a sentence. It never quotes the URL, or a key in it."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not any(mark in url for mark in " @?#")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return None
    return "must be an address such as http://localhost:8000/v1. A key goes in the environment, never in the address."


def is_loopback(host: str) -> bool:
    """Return whether only this machine can be reached at a host name or address."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}[parts.scheme]


def _has_id(model: object) -> bool:
    return isinstance(model, dict) and isinstance(model.get("id"), str)


def _names(models: Sequence[Json]) -> str:
    return ", ".join(model["id"] for model in models)[:400]


def _timed_out(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or isinstance(getattr(error, "reason", None), TimeoutError)


def _may_pass(error: Exception, statuses: tuple[int, ...]) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code in statuses
    return isinstance(getattr(error, "reason", error), ConnectionError | HTTPException)


def _pause(error: Exception, attempt: int) -> float:
    asked = ""
    if isinstance(error, urllib.error.HTTPError):
        asked = error.headers.get("Retry-After", "")
    if asked.isdecimal():
        return min(float(asked), _LONGEST_PAUSE)
    # A generator of its own, as a run's results must not depend on how many requests failed.
    return min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.Random().uniform(0.5, 1)


def _message(error: urllib.error.HTTPError) -> str:
    """Return what the server said: the message of an error in OpenAI's form, else its whole answer."""
    text = ""
    with suppress(OSError, HTTPException):
        text = error.read().decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    if "Location" in error.headers:
        text = f"it has moved to {error.headers['Location']}"
    return printable(text.strip()[:_LONGEST_MESSAGE]) or str(error.reason)
