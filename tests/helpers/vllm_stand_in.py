"""The routes of `vllm serve` that rollouts use, as its source defines them, on a transformers model and loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel

from tests.helpers.oracle import load


class StandIn:
    def __init__(self, folder, processed=False, offset=0.0, without=()):
        """`offset` is taken from every log-prob. `without` are routes that the server was not started with."""
        self.folder, self.processed, self.offset, self.without = folder, processed, offset, without
        self.models, self.calls, self.lock = {"base": load(folder)}, [], threading.Lock()

    def answer(self, route, body):
        self.calls.append((route, body))
        if route in self.without:
            return 404, {"detail": "Not Found"}
        if route == "/v1/models":
            return 200, {"data": [{"id": "base", "parent": None, "max_model_len": 512}]}
        if route == "/v1/completions":
            return 200, {"choices": [self._choice(body, index) for index in range(body["n"])]}
        if route == "/v1/load_lora_adapter":
            self.models[body["lora_name"]] = PeftModel.from_pretrained(load(self.folder), body["lora_path"])
        elif route == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        elif route == "/collective_rpc" and body["method"] == "reload_weights":
            self.models["base"] = load(body["kwargs"]["weights_path"])
        elif route != "/reset_prefix_cache":
            return 404, {"detail": "Not Found"}
        return 200, None

    @torch.no_grad()
    def _choice(self, body, index):
        model, random = self.models[body["model"]], torch.Generator().manual_seed(body["seed"] + index)
        ids, log_probs, stopped = [], [], False
        while len(ids) < body["max_tokens"] and not stopped:
            raw = model(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            logits, top_k = raw / (body["temperature"] or 1), body["top_k"] if body["temperature"] else 1
            logits = logits.masked_fill(logits < logits.topk(top_k or len(raw)).values[-1], -torch.inf)
            ids.append(int(torch.multinomial(logits.softmax(0), 1, generator=random)))
            log_probs.append(float((logits if self.processed else raw).log_softmax(0)[ids[-1]]) - self.offset)
            stopped = ids[-1] in body["stop_token_ids"]
        choice = {"index": index, "finish_reason": "stop" if stopped else "length"}
        choice["token_ids"] = ids if body.get("return_token_ids") else None
        return choice | {"logprobs": None if body.get("logprobs") is None else {"token_logprobs": log_probs}}


@contextmanager
def serving(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with stand_in.lock:
                status, answer = stand_in.answer(self.path, json.loads(body or "null"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"" if answer is None else json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
