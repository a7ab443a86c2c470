"""A judge's endpoint on loopback, whose replies a test writes."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.helpers.datakit import encoder_for
from tests.helpers.tiny import make_tokenizer
from truetune.config import build_config
from truetune.data.prompt_rows import given_prompts
from truetune.rl.rewards.functions import load_reward_functions
from truetune.rl.rewards.scoring import Answer, Rewards


@contextmanager
def judge_server(reply):
    """`reply` takes a request's body, and gives the judge's text, or a status and a whole answer."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, {"data": [{"id": "the-only-one"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body)
            given = reply(body)
            if isinstance(given, str):
                given = 200, {"choices": [{"message": {"content": given}, "finish_reason": "stop"}]}
            self.answer(*given)

        def answer(self, status, value):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()


def shown(body, tag="answer"):
    """The text between a request's own tags."""
    content = body["messages"][-1]["content"]
    code = re.findall(r"with the code (\w+)", content)[-1]
    (text,) = re.findall(rf"<{tag}-{code}>\n(.*?)\n</{tag}-{code}>", content, re.DOTALL)
    return text


def scored(entry, texts, row=None, tokenizer=None, **settings):
    """The scores that one of `reward_funcs` gives to answers to one row, and the means that it logs."""
    (function,) = load_reward_functions(build_config(reward_funcs=entry, **settings).rewards)
    row = row or {}
    encoder = encoder_for([{"prompt": "red"}], tokenizer or make_tokenizer())
    (prompt,) = given_prompts(encoder, [row if "messages" in row else {"prompt": "red"} | row])
    function.function.prepare([prompt], encoder)
    rewards = Rewards([function], [prompt], 60)
    rewards.check_arguments(environments=False)
    scores = rewards.score([Answer(prompt, "red", text, [], None, text) for text in texts], None)
    logged = {name: sum(values) / len(values) for name, values in scores.metrics.items()}
    return [each[function.name] for each in scores.rewards], logged
