import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from truetune import endpoint
from truetune.endpoint import Endpoint, EndpointError
from truetune.errors import InputError


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0)


@contextmanager
def served(answer):
    """`answer` takes a body and gives a status, a value and headers, or None to drop the connection."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.path, self.headers["Authorization"]))
            answered = answer(body)
            if answered:
                status, value, headers = answered
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def echo(body):
    return 200, body, {}


def test_answers_come_in_order_from_requests_that_run_side_by_side():
    together = threading.Barrier(3, timeout=20)

    def answer(body):
        together.wait()
        return echo(body)

    bodies = [{"at": at} for at in range(6)]
    with served(answer) as (url, seen):
        assert Endpoint(url, "url", concurrency=3).post_all("completions", bodies) == bodies
    assert {path for path, _ in seen} == {"/v1/completions"}


def test_a_dropped_connection_and_a_busy_server_are_tried_again():
    answers = [None, (429, {}, {"Retry-After": "0"}), (503, {}, {}), (200, {"ok": 1}, {})]
    with served(lambda body: answers.pop(0)) as (url, seen):
        assert Endpoint(f"{url}/v1/", "url").post("/tokenize", {}) == {"ok": 1}
    assert [path for path, _ in seen] == ["/tokenize"] * 4


def test_a_refusal_is_given_whole_without_the_key_and_is_not_tried_again(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-secret")
    message = "The key sk-secret is wrong. " + "Long. " * 300 + "The remedy."
    with served(lambda body: (401, {"error": {"message": message}}, {})) as (url, seen):
        judge = Endpoint(url, "judge_base_url", key_variable="JUDGE_API_KEY")
        with pytest.raises(EndpointError, match=r"The remedy\. Set JUDGE_API_KEY") as raised:
            judge.post("completions", {})
    assert seen == [("/v1/completions", "Bearer sk-secret")]
    assert raised.value.status == 401
    assert "sk-secret" not in str(raised.value) + raised.value.said


def test_a_key_goes_only_to_the_host_that_it_is_for(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with served(echo) as (other, seen_by_other), served(echo) as (own, seen_by_own):
        Endpoint(other, "url").post("completions", {})
        monkeypatch.setenv("OPENAI_BASE_URL", f"{own}/v1")
        monkeypatch.setenv("http_proxy", other)
        monkeypatch.setenv("no_proxy", "")
        Endpoint(other, "url").post("completions", {})
        Endpoint(own, "url").post("completions", {})
    assert [key for _, key in seen_by_other] == [None, None]
    assert [key for _, key in seen_by_own] == ["Bearer sk-openai"]


def test_a_redirect_is_not_followed():
    with (
        served(echo) as (other, _),
        served(lambda body: (302, {}, {"Location": other})) as (url, _),
        pytest.raises(EndpointError, match=f"answered 302: it has moved to {other}"),
    ):
        Endpoint(url, "url").post("completions", {})


@pytest.mark.parametrize("url", ["", "localhost:1", "file:///x", "http://a:secret@localhost", "http://localhost:x"])
def test_a_bad_address_is_refused_and_not_quoted(url):
    with pytest.raises(InputError, match="judge_base_url must be an address") as raised:
        Endpoint(url, "judge_base_url")
    assert "secret" not in str(raised.value)
