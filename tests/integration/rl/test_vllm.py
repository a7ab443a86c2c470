"""Rollouts from a stand-in for vLLM's server."""

import math
import threading

import numpy as np
import pytest
import torch

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.oracle import assert_step_matches, load, log_prob
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, rollouts, sequence
from tests.helpers.tiny import save_model, step_lines
from tests.helpers.vllm_stand_in import StandIn, serving
from tests.helpers.workers import train_on
from truetune import endpoint
from truetune.inference.sampling import Prompt, Sampling
from truetune.rl.rollouts.vllm import VLLMServer
from truetune.rl.rollouts.vllm_api import VLLMApi
from truetune.rl.rollouts.vllm_proof import SyncProof
from truetune.training.rollouts import TrainerPolicy
from truetune.training.trainer import Trainer

pytest_plugins = ["tests.helpers.rollouts"]

RUN = SMALL | {"data": PROMPTS, "reward_funcs": divisible, "batch_size": 2, "max_completion_length": 4}


def train(server, run, **settings):
    with serving(server) as url:
        return truetune.train(**{"model": server.folder, "output_dir": run} | RUN | settings, vllm_server_base_url=url)


def test_a_mismatch_is_corrected_token_by_token(tiny_llama, tmp_path):
    settings = {"batch_size": 1, "num_generations": 2, "max_completion_length": 100}
    train(StandIn(tiny_llama, offset=0.012), tmp_path, **settings)
    logged, model, (line,) = rollouts(tmp_path), load(tiny_llama), step_lines(tmp_path)
    lengths = [len(each["completion_ids"]) for each in logged]
    assert max(lengths) == 100  # as a whole, its ratio would be 3.3
    assert (line["logprob_gap"], line["capped_corrections"]) == (pytest.approx(0.012, abs=1e-5), 0)
    totals = [log_prob(model, sequence(each)) for each in logged]
    terms = zip(logged, lengths, totals, strict=True)
    loss = -sum(each["advantage"] * (length + total - total.detach()) for each, length, total in terms) / sum(lengths)
    assert_step_matches(tmp_path, tiny_llama, loss * math.exp(0.012), model)


@pytest.mark.parametrize("lora_r", [4, None])
def test_sampling_is_one_step_ahead_and_evaluation_has_the_newest_weights(policy, tmp_path, lora_r):
    server, held_out = StandIn(policy, processed=True), [row | {"prompt": f"{row['prompt']}!"} for row in PROMPTS[:4]]
    result = train(server, tmp_path, lora_r=lora_r, max_steps=3, temperature=0.8, eval_data=held_out)
    gaps = [line["logprob_gap"] for line in step_lines(tmp_path)]
    assert gaps[0] < 1e-5 and min(gaps[1:]) > 1e-3
    loads = ["/v1/load_lora_adapter"] if lora_r else ["/collective_rpc", "/reset_prefix_cache"]
    routes = [route for route, _ in server.calls if route in loads]
    assert routes == loads * 3  # for steps 1 and 2, for step 3, and for the evaluation
    alone = truetune.evaluate(model=tmp_path, data=held_out, reward_funcs=divisible, max_completion_length=4)
    assert result.eval["eval_reward"] == alone["eval_reward"]
    assert list(server.models) == ["base"] and not list(tmp_path.glob(".partial*"))


def test_a_divided_model_trains_on_a_servers_rollouts(policy, tmp_path):
    train(StandIn(policy), tmp_path / "one", max_steps=2)
    with serving(StandIn(policy)) as url:
        settings = RUN | {"max_steps": 2, "tensor_parallel_size": 2, "vllm_server_base_url": url}
        train_on(2, model=policy, output_dir=tmp_path / "two", **settings)
    assert rollouts(tmp_path / "two") == rollouts(tmp_path / "one")
    norms = [[line["grad_norm"] for line in step_lines(tmp_path / run)] for run in ("one", "two")]
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({}, {"temperature": 0.6}, "--logprobs-mode processed_logprobs"),
        ({"processed": True}, {"top_k": 5}, "--logprobs-mode raw_logprobs"),
        ({"without": ["/v1/load_lora_adapter"]}, {"lora_r": 4}, "404.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"without": ["/collective_rpc"]}, {}, "VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1"),
        ({}, {"lora_r": 24}, "greater than max_lora_rank 16.*--max-lora-rank 32$"),
    ],
)
def test_a_server_that_was_started_wrongly_is_explained(policy, tmp_path, server, settings, message):
    with pytest.raises(truetune.TruetuneError, match=message):
        train(StandIn(policy, **server), tmp_path, **settings)


def test_a_later_turn_does_not_repeat_the_draws_of_the_first(tiny_llama):
    flat = Sampling(4, temperature=1e6)  # so the draws alone decide the tokens
    with serving(StandIn(tiny_llama)) as url:
        server = VLLMApi(url, 60)

        def answer(ids):
            return server.complete(server.base, Prompt(ids), flat, frozenset())[0].ids

        first = answer([5, 6])
        assert answer([5, 6]) == first != answer([5, 6, *first, 7])


def test_a_server_with_another_model_is_refused(policy, tmp_path):
    with pytest.raises(truetune.InputError, match="does not sample from the weights that are training"):
        train(StandIn(save_model(tmp_path / "other", seed=1)), tmp_path / "run", model=policy, lora_r=4)


def stale_once(number, old, new):
    return old if number == 3 else new


def stale_head(number, old, new):
    new.lm_head.weight = torch.nn.Parameter(old.lm_head.weight.clone())
    return new


@pytest.mark.parametrize(("took", "lora_r", "step"), [(stale_once, 4, 2), (stale_once, None, 2), (stale_head, None, 1)])
def test_a_sync_that_does_not_take_ends_the_run(policy, tmp_path, took, lora_r, step):
    with pytest.raises(truetune.RunError, match=f"has not taken all the weights of step {step}"):
        train(StandIn(policy, took=took), tmp_path, lora_r=lora_r, max_steps=4, learning_rate=0.1)
    assert not list(tmp_path.glob(".partial*"))


def test_the_proof_allows_for_rounding_and_finds_a_server_that_stands_still():
    random = np.random.default_rng(0)
    moving, still = SyncProof("moving", quantized=False), SyncProof("still", quantized=False)
    start = own = -random.exponential(size=128)
    with pytest.raises(truetune.RunError, match="at still has not taken"):
        for step in range(1000):
            rounding = 0.02 * (1 + step / 1000)
            moving.check(own + random.normal(0, rounding, 128), own + random.normal(0, rounding, 128), step)
            if step == 0 or step == 999:
                still.check(own + random.normal(0, 0.02, 128), start + random.normal(0, 0.02, 128), step)
            own = own + random.normal(0, 0.01, 128)


def test_a_run_in_bf16_sends_bf16_and_its_rounding_is_no_reason_to_refuse(policy, tmp_path):
    server = StandIn(policy)
    train(server, tmp_path, precision="bf16", max_steps=4, learning_rate=0.1)
    result = load(tmp_path).bfloat16().float().state_dict()
    torch.testing.assert_close(server.models["base"].state_dict(), result, rtol=0, atol=0)


def test_several_servers_share_the_prompts_and_all_end_with_the_result(policy, tmp_path, monkeypatch):
    class Dropping(StandIn):
        def answer(self, route, body):
            answer = super().answer(route, body)
            return (None, None) if [each for each, _ in self.calls].count(route) == 1 else answer

    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0)
    servers = [StandIn(policy, busy_resets=1), Dropping(policy)]
    with serving(servers[0]) as one, serving(servers[1]) as other:
        truetune.train(model=policy, output_dir=tmp_path, **RUN | {"max_steps": 3}, vllm_server_base_url=[one, other])
    result = load(tmp_path).state_dict()
    for server in servers:
        assert sum(bool(body and body.get("n") == RUN["num_generations"]) for _, body in server.calls) >= 2
        torch.testing.assert_close(server.models["base"].state_dict(), result, rtol=0, atol=0)


def test_a_request_in_progress_keeps_its_adapter_and_holds_up_no_sync(policy, tmp_path, monkeypatch):
    started, may_end = threading.Event(), threading.Event()
    complete = VLLMApi.complete

    def slowly(self, model, prompt, *arguments):
        if prompt.ids == [7]:
            started.set()
            assert may_end.wait(60)
        return complete(self, model, prompt, *arguments)

    monkeypatch.setattr(VLLMApi, "complete", slowly)
    stand_in, answers = StandIn(policy), []
    with serving(stand_in) as url:
        trainer = Trainer(model=policy, lora_r=4, device="cpu", max_length=256)
        config = trainer.config.updated(vllm_server_base_url=(url,), output_dir=str(tmp_path), max_completion_length=4)
        server = VLLMServer(TrainerPolicy(trainer), config, [5, 6], quantized=False)
        server.sync()
        slow = threading.Thread(target=lambda: answers.extend(server.complete(Prompt([7]), Sampling(2))))
        slow.start()
        assert started.wait(60)
        for adapters in (2, 2, 1):
            monkeypatch.setattr(TrainerPolicy, "steps", len(stand_in.loaded))
            if adapters == 1:
                may_end.set()
                slow.join()
            server.sync()
            assert len(stand_in.models) - 1 == len(list(tmp_path.iterdir())) == adapters
    assert len(answers) == 1


def test_lora_on_a_base_model_leaves_the_rows_that_vllm_cannot_take(tmp_path):
    base = save_model(tmp_path / "base", eos_token_id=0)
    with said_notices() as notices:
        train(StandIn(base), tmp_path / "run", lora_r=4, max_steps=3)
    assert "whose rows vLLM cannot take. They stay as they are" in " ".join(notices)


@pytest.mark.parametrize("began_on_vllm", [True, False])
def test_a_base_models_lora_run_cannot_change_over_to_or_from_vllm(tmp_path, began_on_vllm):
    base = save_model(tmp_path / "base", eos_token_id=0)
    settings = RUN | {"model": base, "output_dir": tmp_path / "run", "lora_r": 4, "save_steps": 1}
    with serving(StandIn(base)) as url:
        first, second = (url, None) if began_on_vllm else (None, url)
        truetune.train(**settings, vllm_server_base_url=first)
        with pytest.raises(truetune.InputError, match="chat markers train only without it"):
            truetune.train(**settings | {"max_steps": 2}, vllm_server_base_url=second)


def test_lora_on_experts(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    model = save_model(tmp_path / "model", "qwen3_moe", **sizes)
    with pytest.raises(truetune.RunError, match=r"--max-lora-rank 32 --enable-mixed-moe-lora-format$"):
        train(StandIn(model), tmp_path / "refused", lora_r=16)
    train(StandIn(model, max_lora_rank=32, mixed_moe=True), tmp_path / "run", lora_r=16, max_steps=3)


def test_a_quantised_base_is_no_reason_to_refuse(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=64, initializer_range=0.2)
    with said_notices() as notices:
        train(StandIn(model), tmp_path / "run", lora_r=4, load_in_4bit=True, max_steps=4, learning_rate=0.02)
    assert step_lines(tmp_path / "run")[0]["logprob_gap"] > 0.25
    assert "as where one side is quantised" in " ".join(notices)


def test_the_mode_is_told_although_two_tokens_tie(policy):
    server = StandIn(policy)
    server.models["base"].lm_head.weight.data.zero_()
    with serving(server) as url:
        for server.processed in (True, False):
            assert VLLMApi(url, 60).processes_log_probs([5]) == server.processed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_r": 4, "use_dora": True}, "use_dora"),
        ({"lora_r": 4, "modules_to_save": "norm"}, "modules_to_save"),
        ({"lora_r": 4, "lora_target_modules": "q_proj,lm_head"}, "an adapter on the output layer"),
        ({"new_tokens": [f"pear{number}" for number in range(100)]}, "embedding cannot grow"),
    ],
)
def test_what_vllm_cannot_take_is_refused_before_the_model_loads(policy, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(Trainer, "_build_engine", lambda _: pytest.fail("it loaded"))
    with pytest.raises(truetune.InputError, match=message):
        train(StandIn(policy), tmp_path, **settings)
