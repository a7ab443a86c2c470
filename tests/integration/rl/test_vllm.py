"""Rollouts from a stand-in for vLLM's server."""

import math

import pytest

import truetune
from tests.helpers.oracle import assert_step_matches, load, log_prob
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, rollouts, sequence
from tests.helpers.tiny import save_model, step_lines
from tests.helpers.vllm_stand_in import StandIn, serving
from tests.helpers.workers import train_on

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
        ({"without": ["/collective_rpc"]}, {}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_a_server_that_was_started_wrongly_is_explained(policy, tmp_path, server, settings, message):
    with pytest.raises(truetune.TruetuneError, match=message):
        train(StandIn(policy, **server), tmp_path, **settings)


def test_a_server_with_another_model_is_refused(policy, tmp_path):
    with pytest.raises(truetune.InputError, match="does not sample from the weights that are training"):
        train(StandIn(save_model(tmp_path / "other", seed=1)), tmp_path / "run", model=policy, lora_r=4)
