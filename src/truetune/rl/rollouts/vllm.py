"""Rollouts from a stock `vllm serve`, which reads new weights from a folder that both machines see."""

import json
import os
import tempfile
import threading
import urllib.error
import urllib.request
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any

from truetune import files
from truetune.config import RunConfig
from truetune.errors import InputError, RunError, first_line
from truetune.inference.draw import seed_of
from truetune.inference.sampling import Completion, Prompt, Sampling
from truetune.rl.rollouts.backends import Pending, Policy

_MOST_REQUESTS = 256
_NEEDS = {
    "/v1/load_lora_adapter": "Start it with --enable-lora --max-lora-rank {rank}, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    "/collective_rpc": "Start it with VLLM_SERVER_DEV_MODE=1",
}


class VLLMServer:
    """The backend that samples on a server, while the last batch trains."""

    overlaps = True

    def __init__(self, policy: Policy, config: RunConfig) -> None:
        self._policy = policy
        self._stops = sorted(policy.stop_token_ids)
        self._url = str(config.rewards.vllm_server_base_url).rstrip("/").removesuffix("/v1")
        self._seconds = config.rewards.vllm_server_timeout
        self._lora_rank = config.adapter.lora_r
        self._parent = Path(config.output.output_dir or tempfile.gettempdir()).absolute()  # of the weights' folders
        try:
            served = next(model for model in self._get("/v1/models")["data"] if not model.get("parent"))
        except (KeyError, TypeError, StopIteration):
            raise InputError(
                f"vllm_server_base_url: {self._url} lists no model. Is it a vLLM server?",
                settings=["vllm_server_base_url"],
            ) from None
        self._model = served["id"]
        self._context = served.get("max_model_len") or policy.context_length
        self._steps: int | None = None  # of the weights that the server has
        self._folder: Path | None = None
        self._in_flight: list[Future[list[Completion]]] = []
        self._slots = threading.Semaphore(_MOST_REQUESTS)

    def check_log_probs(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        """Check which log-probs the server gives.

        A training pass applies the temperature, but not top_p or top_k. vLLM's log-probs have all three, or none.
        """
        tempered = sampling.temperature != 1
        cut = sampling.top_p < 1 or sampling.top_k > 0
        if tempered and cut:
            raise InputError("With vllm_server_base_url, change either temperature, or top_p and top_k, not both.")
        if not tempered and not cut:
            return
        (probe,) = self._complete(Prompt(prompt), Sampling(8, temperature=1, top_k=1))
        is_processed = not any(probe.log_probs)
        if tempered != is_processed:
            mode = "processed_logprobs" if tempered else "raw_logprobs"
            raise InputError(
                f"The log-probs of the vLLM server at {self._url} would not be those of a training pass. "
                f"With these sampling settings, start it with --logprobs-mode {mode}."
            )

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Pending:
        futures: list[Future[list[Completion]]] = [Future() for _ in prompts]
        for future, prompt in zip(futures, prompts, strict=True):  # daemons, so that a stopped run need not wait
            threading.Thread(target=self._fulfil, args=(future, prompt, sampling), daemon=True).start()
        self._in_flight = [*(future for future in self._in_flight if not future.done()), *futures]
        return lambda: [future.result() for future in futures]

    def sync(self) -> None:
        world = self._policy.world
        if self._steps == self._policy.steps:
            return
        wait(self._in_flight)  # no completion may come from two sets of weights
        # vLLM's prefix cache tells adapters apart by name, so each gets a new one.
        name = world.gather(f"{files.PARTIAL_PREFIX}vllm-{uuid.uuid4().hex[:12]}")[0]
        folder = self._parent / name
        self._policy.save_weights(folder)
        if world.is_main:
            self._load(folder)
        world.barrier()
        if self._lora_rank:
            self._model = name
        self._steps = self._policy.steps
        self._folder = folder

    def close(self) -> None:
        if self._folder is not None and self._policy.world.is_main:
            with suppress(RunError):  # the server may be why the run ends
                self._drop_previous()
            files.remove(self._folder)
        self._steps = None
        self._folder = None

    def _load(self, folder: Path) -> None:
        try:
            if self._lora_rank:
                self._request("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            else:
                self._request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
                self._request("/reset_prefix_cache", {})
        except RunError:
            files.remove(folder)
            raise
        self._drop_previous()

    def _drop_previous(self) -> None:
        if self._folder is not None:
            if self._lora_rank:
                self._request("/v1/unload_lora_adapter", {"lora_name": self._folder.name})
            files.remove(self._folder)

    def _fulfil(self, future: Future[list[Completion]], prompt: Prompt, sampling: Sampling) -> None:
        try:
            with self._slots:
                future.set_result(self._complete(prompt, sampling))
        except Exception as error:
            future.set_exception(error)

    def _complete(self, prompt: Prompt, sampling: Sampling) -> list[Completion]:
        limit = sampling.limit_for(prompt, self._context)
        if limit < 1:
            return [Completion() for _ in range(prompt.count)]
        body = {
            "model": self._model,
            "prompt": list(prompt.ids),
            "n": prompt.count,
            "seed": seed_of(prompt.key, prompt.first_index) >> 2,
            "max_tokens": limit,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            # What a request leaves out, vLLM takes from the model's generation_config.json.
            **{"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
            "stop_token_ids": self._stops,
            "logprobs": 0,
            "return_token_ids": True,
        }
        try:
            choices = sorted(self._get("/v1/completions", body)["choices"], key=lambda choice: choice["index"])
            completions = [_completion(choice) for choice in choices]
            if len(completions) == prompt.count:
                return completions
            problem = f"{len(completions)} completions for {prompt.count}"
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
        raise RunError(f"The vLLM server at {self._url} gave an answer that cannot be trained on ({problem}).")

    def _get(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            return json.loads(self._request(route, body))
        except ValueError:
            raise RunError(f"{self._url}{route} did not answer in JSON. Is it a vLLM server?") from None

    def _request(self, route: str, body: dict[str, Any] | None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data, {"Content-Type": "application/json"})
        key = os.environ.get("VLLM_API_KEY")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=self._seconds) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            advice = self._advice(route, error.code)
            problem = f"answered {error.code}: {error.read(300).decode(errors='replace')}. {advice}".rstrip(". ")
        except (OSError, HTTPException) as error:
            problem = f"cannot be reached: {first_line(error)}"
        raise RunError(f"The vLLM server's {self._url}{route} {problem}.")

    def _advice(self, route: str, status: int) -> str:
        if status == HTTPStatus.UNAUTHORIZED:
            return "Set VLLM_API_KEY"
        if route in _NEEDS:
            return f"{_NEEDS[route].format(rank=self._lora_rank)}, where it can read output_dir"
        return ""


def _completion(choice: dict[str, Any]) -> Completion:
    ids = list(choice["token_ids"])
    log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
    if len(ids) != len(log_probs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"{len(ids)} tokens, {len(log_probs)} log-probs, finish_reason {choice['finish_reason']}")
    return Completion(ids, log_probs, finished=choice["finish_reason"] == "stop")
