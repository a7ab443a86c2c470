"""With `max_staleness`, later batches run while one trains. Events order the rollouts, so nothing is timed."""

import asyncio
import functools
import threading

import pytest
import torch

import truetune
from tests.helpers.oracle import load
from tests.helpers.rollouts import rollouts, scripted, weights
from tests.helpers.tiny import step_lines
from tests.helpers.vllm_stand_in import StandIn, serving
from tests.integration.rl.test_agents import RUN, asker, score, user
from tests.integration.rl.test_tools import RUN as TOOL_RUN
from tests.integration.rl.test_tools import call, caller, turns  # noqa: F401 - a fixture
from truetune.notices import recorded_notices

pytest_plugins = ["tests.helpers.rollouts"]


def token_log_probs(model, call):
    ids, count = torch.tensor(call["prompt_ids"] + call["completion_ids"]), len(call["completion_ids"])
    return model(ids[None]).logits[0, -count - 1 : -1].log_softmax(1)[range(count), ids[-count:]]


@pytest.mark.parametrize("on_vllm", [False, True])
def test_a_rollout_spans_an_update_and_each_token_is_corrected_against_its_own_weights(policy, tmp_path, on_vllm):
    has_asked, has_updated = threading.Semaphore(0), threading.Event()

    def agent(row, base_url, api_key):
        """Step 1 cannot end until step 2's rollouts have had a turn, and those wait for its update."""
        ask = asker(base_url, api_key)
        messages = [user(row["animal"])]
        messages += [ask(messages), user("runs")]
        if row["animal"] == "cat":
            assert has_asked.acquire(timeout=60)
        else:
            has_asked.release()
            assert has_updated.wait(60)
        return score(ask(messages))

    settings = RUN | {"model": policy, "batch_size": 1, "max_steps": 2, "learning_rate": 0.2, "save_steps": 1}
    settings |= {"agent": agent, "max_staleness": 1, "callbacks": lambda _: has_updated.set(), "output_dir": tmp_path}
    with serving(StandIn(policy)) as url:
        truetune.train(**settings, vllm_server_base_url=url if on_vllm else None)

    start, model, logged = load(policy), load(policy), rollouts(tmp_path)
    for step, line in enumerate(step_lines(tmp_path), 1):
        calls = [(each["advantage"], call) for each in logged if each["step"] == step for call in each["calls"]]
        terms = []
        for at, (advantage, made) in enumerate(calls):
            own = token_log_probs(model, made)
            sampled = torch.tensor(made["log_probs"])
            if at % 2 == 0 or not on_vllm:  # a server gets the new weights a moment after the update
                torch.testing.assert_close(
                    sampled, token_log_probs(model if at % 2 else start, made), atol=1e-4, rtol=0
                )
            terms.append(-advantage * own * (own.detach() - sampled).exp().clamp(max=3))
        model.zero_grad()
        torch.cat(terms).mean().backward()
        for parameter in model.parameters():
            parameter.data -= 0.2 * parameter.grad
        assert line["sampler_idle_seconds"] >= 0 and 0 < line["trainer_idle_seconds"] < line["seconds"]
    assert line["logprob_gap"] > 0.02 and 0.5 <= line["staleness"] <= 1
    expected = dict(model.named_parameters())
    torch.testing.assert_close(
        weights(tmp_path), {name: expected[name] for name in weights(tmp_path)}, atol=2e-5, rtol=0
    )


def test_no_rollout_is_older_than_allowed_and_a_resumed_run_loses_no_row(policy, tmp_path):
    def fail_after_three(line):
        return 1 / (line["step"] - 3)

    settings = RUN | {"model": policy, "data": [{"prompt": f"cat {row}"} for row in range(6)], "batch_size": 1}
    settings |= {"reward_funcs": lambda completion_ids: list(map(sum, completion_ids)), "output_dir": tmp_path}
    settings |= {"max_steps": 6, "max_staleness": 2, "save_steps": 2, "learning_rate": 0.01}
    with pytest.raises(ZeroDivisionError):
        truetune.train(**settings, callbacks=fail_after_three)
    assert [line["staleness"] for line in step_lines(tmp_path)] == [0, 1, 2]
    truetune.train(**settings)
    assert [line["staleness"] for line in step_lines(tmp_path)] == [0, 1, 0, 1, 2, 2]
    assert [(line["step"], line["row"]) for line in rollouts(tmp_path)[::2]] == [(at, at) for at in range(1, 7)]


@pytest.mark.parametrize("setting", ["async", "max_staleness", "max_running_tools"])
def test_a_slow_tool_holds_up_only_its_own_rollout(caller, tmp_path, monkeypatch, setting):  # noqa: F811
    """One rollout's first call returns only once the other has made its second."""
    opened = threading.Event()

    def door(action: str) -> str:
        """Use the door.

        Args:
            action: What to do.
        """
        if action == "open":
            opened.set()
        return str(action != "wait" or opened.wait(30))

    async def async_door(action: str) -> str:
        return await asyncio.to_thread(door, action)

    tool = functools.update_wrapper(async_door, door) if setting == "async" else door
    quick = [call("door", action="knock"), call("door", action="open"), "done"]
    scripted(monkeypatch, turns([call("door", action="wait"), "done"], quick))
    with recorded_notices() as notices:
        settings = TOOL_RUN | ({} if setting == "async" else {setting: 2})
        truetune.train(model=caller, output_dir=tmp_path, tools=tool, reward_funcs="regex:done", **settings)
    assert "tool\nTrue" in rollouts(tmp_path)[0]["completion"]
    assert ("tools_in_threads" in {each.code for each in notices}) == (setting == "max_staleness")
