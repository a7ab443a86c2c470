"""The routes of `vllm serve` that truetune uses, on a transformers model and loopback.

It follows the source of vLLM 0.36, with its limits and the gist of its errors. `test_real_vllm.py` runs the same
trainings against a real server.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import llguidance
import llguidance.hf
import torch
from peft import PeftModel
from safetensors import safe_open
from transformers import AutoTokenizer

from tests.helpers.oracle import load

CONTEXT = 512
_ONE_AT_A_TIME = threading.Lock()  # for all servers, since transformers cannot load two models at once


class Refusal(Exception):
    """A status and a message."""


class StandIn:
    """A server, as it was started.

    Args:
        offset: Is taken from the log-prob of every sampled token.
        without: Routes that it lacks.
        busy_resets: How often it declines to reset its prefix cache, each time that it has loaded weights.
        took: Gets a load's number, the old model and the new, and returns the one that is served.
    """

    def __init__(
        self,
        folder,
        processed=False,
        offset=0.0,
        without=(),
        max_lora_rank=16,
        mixed_moe=False,
        busy_resets=0,
        took=lambda number, old, new: new,
    ):
        self.folder, self.processed, self.offset, self.without = folder, processed, offset, without
        self.max_lora_rank, self.mixed_moe, self.busy_resets, self.took = max_lora_rank, mixed_moe, busy_resets, took
        self.models, self.calls, self.lock = {"base": load(folder)}, [], _ONE_AT_A_TIME
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.loaded = [self.models["base"]]
        self.resets_owed = 0

    def answer(self, route, body):
        self.calls.append((route, body))
        routes = {
            "/v1/models": self._models,
            "/v1/completions": self._completions,
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/collective_rpc": self._reload,
            "/reset_prefix_cache": self._reset,
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
        }
        if route in self.without or route not in routes:
            return 404, {"detail": "Not Found"}
        try:
            return 200, routes[route](body)
        except Refusal as refusal:
            status, message = refusal.args
            return status, {"error": {"message": message, "param": None, "code": status}}

    def _models(self, _):
        adapters = [{"id": name, "parent": "base", "max_model_len": None} for name in self.models if name != "base"]
        return {"data": [{"id": "base", "parent": None, "max_model_len": CONTEXT}, *adapters]}

    def _take(self, name, model):
        self.loaded.append(self.took(len(self.loaded), self.loaded[-1], model))
        self.models[name] = self.loaded[-1]

    def _load_adapter(self, body):
        name, folder = body["lora_name"], Path(body["lora_path"])
        if name in self.models:
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not (folder / "adapter_config.json").exists():
            raise Refusal(404, f"Loading lora {name} failed: No adapter found for {folder}")
        config = json.loads((folder / "adapter_config.json").read_text())
        if config["use_dora"] or config["modules_to_save"]:
            raise Refusal(500, "vLLM does not yet support DoRA, or modules_to_save.")
        rank = max([config["r"], *config["rank_pattern"].values()])
        if rank > self.max_lora_rank:
            raise Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            keys = file.keys()
        for key in keys:
            if ".lora_" not in key:
                raise Refusal(500, f"{key} is unsupported LoRA weight")
            if ".experts." in key and not (self.mixed_moe and body.get("is_3d_lora_weight")):
                raise Refusal(500, "Start the engine with enable_mixed_moe_lora_format=True and set is_3d_lora_weight")
        self._take(name, PeftModel.from_pretrained(load(self.folder), folder))

    def _unload_adapter(self, body):
        if self.models.pop(body["lora_name"], None) is None:
            raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")

    def _reload(self, body):
        assert body["method"] == "reload_weights"
        self._take("base", load(body["kwargs"]["weights_path"]))
        self.resets_owed = self.busy_resets + 1
        return {"results": [None]}

    def _reset(self, _):
        self.resets_owed = max(self.resets_owed - 1, 0)
        return {"success": not self.resets_owed}

    @torch.no_grad()
    def _completions(self, body):
        if body["model"] not in self.models:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if self.resets_owed:  # a real one would answer, from the old weights' keys and values
            raise Refusal(500, "The prefix cache is stale.")
        if len(body["prompt"]) + body["max_tokens"] > CONTEXT:
            raise Refusal(400, f"This model's maximum context length is {CONTEXT} tokens.")
        if max(body.get("logprobs") or 0, body.get("prompt_logprobs") or 0) > 20:
            raise Refusal(400, "Requested more logprobs, which is greater than max allowed: 20")
        if body.get("prompt_logprobs") is not None and len(self.models) > 1:  # as 0.32 does on a CPU
            raise Refusal(500, "EngineCore encountered an issue.")
        return {"choices": [self._choice(body, index) for index in range(body.get("n", 1))]}

    def _choice(self, body, index):
        model, random = self.models[body["model"]], torch.Generator().manual_seed(body.get("seed", 0) + index)
        temperature = body.get("temperature", 1)
        stops = [*body.get("stop_token_ids", ()), *([] if body.get("ignore_eos") else [self.tokenizer.eos_token_id])]
        matcher = self._matcher(body)
        ids, log_probs, tops, stopped = [], [], [], False
        while len(ids) < body["max_tokens"] and not stopped:
            raw = model(torch.tensor([body["prompt"] + ids])).logits[0, -1]
            if matcher:  # the mask comes before even the raw log-probs
                raw[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
            logits, top_k = raw / (temperature or 1), body.get("top_k") if temperature else 1
            if "allowed_token_ids" in body:
                logits[[token not in body["allowed_token_ids"] for token in range(len(raw))]] = -torch.inf
            logits = logits.masked_fill(logits < logits.topk(top_k or len(raw)).values[-1], -torch.inf)
            ids.append(int(torch.multinomial(logits.softmax(0), 1, generator=random)))
            given = (logits if self.processed else raw).log_softmax(0).clamp(min=-9999) - self.offset
            log_probs.append(float(given[ids[-1]]))
            tops.append({f"token_id:{t}": v for t, v in _top(given, ids[-1], body.get("logprobs") or 0).items()})
            stopped = ids[-1] in stops
            if matcher:
                matcher.consume_token(ids[-1])
        return {
            "index": index,
            "finish_reason": "stop" if stopped else "length",
            "token_ids": ids if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": log_probs, "top_logprobs": tops},
            "prompt_logprobs": self._prompt_log_probs(model, body),
        }

    def _matcher(self, body):
        if "structured_outputs" not in body:
            return None
        grammar = llguidance.grammar_from("grammar", body["structured_outputs"]["grammar"])
        tokenizer = llguidance.hf.from_tokenizer(self.tokenizer, self.models["base"].config.vocab_size)
        return llguidance.LLMatcher(tokenizer, grammar)

    def _prompt_log_probs(self, model, body):
        if body.get("prompt_logprobs") is None:
            return None
        rows = model(torch.tensor([body["prompt"]])).logits[0, :-1].log_softmax(1)
        tops = [_top(row, token, body["prompt_logprobs"]) for row, token in zip(rows, body["prompt"][1:], strict=True)]
        return [None, *({token: {"logprob": value} for token, value in top.items()} for top in tops)]


def _top(log_probs, own, count):
    return {token: float(log_probs[token]) for token in [own, *log_probs.topk(count).indices.tolist()]}


@contextmanager
def serving(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with stand_in.lock:
                status, answer = stand_in.answer(self.path, json.loads(body or "null"))
            if status is None:  # the connection drops
                return
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"" if answer is None else json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
