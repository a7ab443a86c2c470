"""The routes of one stock `vllm serve` that rollouts use, and what to tell a user whose server lacks one."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from truetune.endpoint import Endpoint, EndpointError, Json
from truetune.errors import RunError, first_line
from truetune.inference.draw import seed_of
from truetune.inference.sampling import Completion, Prompt, Sampling, TokenScore
from truetune.inference.steering import Rules, Steering

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
_SECONDS_BETWEEN_RESETS = 0.2
_CERTAIN = -1e-3  # a log-prob


@dataclass(frozen=True)
class Weights:
    """A folder that a server can load: a whole model, or an adapter of some `rank`."""

    folder: Path
    rank: int = 0  # the highest of its layers'
    has_experts: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Weights":
        file = folder / "adapter_config.json"
        if not file.exists():
            return cls(folder)
        config = json.loads(file.read_text())
        rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
        return cls(folder, rank, bool(config.get("target_parameters")))

    @property
    def start_command(self) -> str:
        """What starts a server that takes these weights."""
        serve = "vllm serve MODEL --host 127.0.0.1"
        if not self.rank:
            return f"VLLM_SERVER_DEV_MODE=1 {serve}"
        rank = next((rank for rank in _LORA_RANKS if rank >= self.rank), _LORA_RANKS[-1])
        command = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {serve} --enable-lora --max-loras 2 --max-lora-rank {rank}"
        if self.has_experts:
            return f"{command} --enable-mixed-moe-lora-format"
        return command


class VLLMApi:
    """One server. `base` is its name for the model that it was started with."""

    def __init__(self, url: str, seconds: float) -> None:
        self.endpoint = Endpoint(url, "vllm_server_base_url", key_variable="VLLM_API_KEY", timeout=seconds)
        self.url = self.endpoint.root
        self._seconds = seconds
        served = min(self.endpoint.models(), key=lambda model: bool(model.get("parent")))
        self.base: str = served["id"]
        self.context: int | None = served.get("max_model_len")

    def complete(self, model: str, prompt: Prompt, sampling: Sampling, stops: frozenset[int]) -> list[Completion]:
        """Return a prompt's completions, each of up to `sampling.max_completion_length` tokens."""
        guides = [guide for guide in prompt.guides.values() if isinstance(guide, Steering)]
        rules = guides[0].rules if guides else Rules()
        if sampling.stop_token_ids is None:
            own_stops = stops
        else:
            own_stops = sampling.stop_token_ids
        body = _rule_fields(rules) | {
            "model": model,
            "prompt": list(prompt.ids),
            "n": prompt.count,
            "seed": _seed(prompt),
            "max_tokens": sampling.max_completion_length,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop_token_ids": sorted(own_stops),
            "ignore_eos": not stops <= own_stops,
            "logprobs": sampling.alternatives or 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        answer = self.endpoint.post("completions", body)
        try:
            choices = sorted(answer["choices"], key=lambda choice: choice["index"])
            if len(choices) != prompt.count:
                raise ValueError(f"{len(choices)} completions for {prompt.count}")
            completions = [_completion(choice, sampling.alternatives) for choice in choices]
        except (KeyError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise RunError(f"The vLLM server at {self.url} gave an unusable answer ({problem}).") from None
        if rules.grammar:
            for completion in completions:
                completion.forced = rules.grammar.forced_places(completion.ids, own_stops)
        return completions

    def processes_log_probs(self, prompt: Sequence[int]) -> bool:
        """Return whether log-probs are those after temperature, top_p and top_k.

        Then a token is certain when it is the only one allowed. In a model's own distribution, two cannot both be.
        """
        log_probs = []
        for token in (0, 1):
            only = Steering(Rules(allowed_token_ids=(token,)), prompt, frozenset(), 1)
            (completion,) = self.complete(self.base, Prompt(prompt, guides={0: only}), Sampling(1, 1), frozenset())
            log_probs += completion.log_probs
        return min(log_probs) > _CERTAIN

    def load(self, weights: Weights) -> None:
        """Load an adapter under its folder's name, or replace all the weights. No request may be running for that."""
        try:
            if weights.rank:
                self._load_adapter(weights)
            else:
                self._load_whole(weights.folder)
        except EndpointError as error:
            advice = _advice(error, weights)
            raise RunError(f"{error} {advice}".strip(), settings=["vllm_server_base_url"]) from None

    def unload(self, adapter: str) -> None:
        with suppress(EndpointError):  # the server may be why the run ends, and a name that is left does no harm
            self.endpoint.send("unload_lora_adapter", {"lora_name": adapter})

    def _load_adapter(self, weights: Weights) -> None:
        folder = weights.folder
        body = {"lora_name": folder.name, "lora_path": str(folder), "is_3d_lora_weight": weights.has_experts}
        try:
            self.endpoint.send("load_lora_adapter", body)
        except EndpointError as error:
            if "already been loaded" not in error.said:  # by this very request, before its connection dropped
                raise

    def _load_whole(self, folder: Path) -> None:
        self.endpoint.send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        deadline = time.monotonic() + self._seconds
        while not self._reset_prefix_cache():
            if time.monotonic() > deadline:
                raise RunError(
                    f"The vLLM server at {self.url} still holds keys and values of the old weights after "
                    f"{self._seconds:g} seconds. Does another client use it?",
                    settings=["vllm_server_timeout"],
                )
            time.sleep(_SECONDS_BETWEEN_RESETS)

    def _reset_prefix_cache(self) -> bool:
        """The server declines, with status 200, while a request holds any of the cache. Older ones answer nothing."""
        answer = self.endpoint.send("/reset_prefix_cache", {})
        return not answer or bool(json.loads(answer).get("success"))


def _seed(prompt: Prompt) -> int:
    """vLLM starts each request's draws anew from its seed, so a later turn would repeat the luck of the first."""
    of_the_rollout = seed_of(prompt.key, prompt.first_index)
    return seed_of(prompt.key._replace(seed=of_the_rollout), len(prompt.ids)) >> 2


def _rule_fields(rules: Rules) -> Json:
    """Neutral values are sent too: what a request leaves out, vLLM takes from the model's generation_config.json."""
    fields: Json = {
        "min_p": rules.min_p,
        "min_tokens": rules.min_tokens,
        "repetition_penalty": rules.repetition_penalty,
        "presence_penalty": rules.presence_penalty,
        "frequency_penalty": rules.frequency_penalty,
    }
    if rules.logit_bias:
        fields["logit_bias"] = dict(rules.logit_bias)
    if rules.allowed_token_ids:
        fields["allowed_token_ids"] = rules.allowed_token_ids
    if rules.grammar:
        fields["structured_outputs"] = {"grammar": rules.grammar.lark}
    return fields


def _completion(choice: Json, alternatives: int | None) -> Completion:
    ids = list(choice["token_ids"])
    log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
    if len(ids) != len(log_probs) or choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"{len(ids)} tokens, {len(log_probs)} log-probs, finish_reason {choice['finish_reason']}")
    completion = Completion(ids, log_probs, finished=choice["finish_reason"] == "stop")
    if alternatives is not None:
        for log_prob, named in zip(log_probs, choice["logprobs"]["top_logprobs"], strict=True):
            top = [(int(name.removeprefix("token_id:")), float(value)) for name, value in named.items()]
            top.sort(key=lambda entry: -entry[1])
            rank = 1 + sum(value > log_prob for _, value in top)
            completion.scores.append(TokenScore(log_prob, rank, top[:alternatives]))
    return completion


def _advice(error: EndpointError, weights: Weights) -> str:
    """Advise a way to start the server only where that is the cause."""
    if str(weights.folder) in error.said and ("No adapter found" in error.said or not weights.rank):
        return f"The server must be able to read {weights.folder.parent}, by that very path."
    if weights.rank > _LORA_RANKS[-1]:
        return f"vLLM takes no rank above {_LORA_RANKS[-1]}."
    flags = ("max_lora_rank", "mixed_moe_lora_format", "enable_lora", "LoRA is not enabled", "lora_manager")
    if error.status == HTTPStatus.NOT_FOUND or any(flag in error.said for flag in flags):
        return f"Start it so: {weights.start_command}"
    return ""
