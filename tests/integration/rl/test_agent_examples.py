"""examples/agent, each through its real library. Every server is on loopback."""

import json
import os
import runpy
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import uvicorn

import truetune
from benchmarks import agents as benchmark
from tests.helpers.rollouts import SMALL, rollouts, scripted
from tests.helpers.tiny import step_lines
from tests.integration.rl.test_agents import asker, user
from tests.integration.rl.test_tools import TOKENIZER, call, caller, turns  # noqa: F401 - a fixture
from truetune.inference.serving.server import listen

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples/agent"
VERIFIERS = Path(os.environ.get("VERIFIERS_PYTHON", ROOT / ".tools/verifiers/bin/python"))
RUN = SMALL | {"batch_size": 1, "num_generations": 2, "max_completion_length": 200}
SUM = [{"prompt": "What is 7 + 5?", "answer": 12}]


def played(run):
    return [(len(line["calls"]), line["reward"]) for line in rollouts(run)]


def by_rollout(monkeypatch, *scripts):
    """The first rollout to call gets the first script, and then each is known by its first answer."""
    waiting = list(scripts)

    def write(ids, _):
        earlier = TOKENIZER.decode(ids).split("<|im_start|>assistant\n")[1:-1]
        script = next(each for each in scripts if earlier[0].startswith(each[0][:12])) if earlier else waiting.pop(0)
        return [*TOKENIZER.encode(script[len(earlier)]), 2]

    scripted(monkeypatch, write)


@pytest.mark.parametrize("as_command", [False, pytest.param(True, marks=pytest.mark.on_request)])
def test_the_openai_client(tiny_llama, tmp_path, monkeypatch, as_command):
    by_rollout(monkeypatch, ["Ben.", "Carl has.", "In the car."], ["It is Ben", "Anna"])
    monkeypatch.chdir(ROOT)
    settings = RUN | {"data": [{"people": ["Anna", "Ben", "Carl"], "place": "car"}]}
    settings |= {"eval_fraction": None, "eval_steps": None}
    if as_command:
        settings |= {"agent": None, "agent_command": f"{sys.executable} examples/agent/keys.py"}
    truetune.train(EXAMPLES / "keys.yaml", model=tiny_llama, output_dir=tmp_path, **settings)
    assert sorted(played(tmp_path)) == [(2, 1 / 3), (3, 1)]


def test_the_agents_sdk(caller, tmp_path, monkeypatch):  # noqa: F811
    """Traces go to a list here. The SDK has made one already, and so has read its variable."""
    agents, traces = pytest.importorskip("agents"), []
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "")  # so that it is put back
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    agents.set_trace_processors([mock.Mock(on_trace_start=traces.append)])
    agents.set_tracing_disabled(False)
    with agents.trace("earlier"):
        pass
    by_rollout(monkeypatch, [call("add", a=7, b=5), "It is 12."], ["13"])
    settings = RUN | {"agent": f"{EXAMPLES}/agents_sdk.py:solve", "reward_funcs": f"{ROOT}/examples/sums.py:correct"}
    truetune.train(model=caller, data=SUM, output_dir=tmp_path, **settings)
    assert sorted(played(tmp_path)) == [(1, 0), (2, 1)]
    assert [trace.name for trace in traces] == ["earlier"] and os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
    first, second = max((line["calls"] for line in rollouts(tmp_path)), key=len)
    assert second["shared"] == len(first["prompt_ids"] + first["completion_ids"]) and "tool\n12" in second["prompt"]


@pytest.mark.parametrize("turns_taken", [1, 2])
def test_a_grader_gets_an_agents_tool_calls(caller, tmp_path, monkeypatch, turns_taken):  # noqa: F811
    def agent(row, base_url, api_key):
        client, messages = asker(base_url, api_key).client, [user(row["prompt"])]
        tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
        for _ in range(turns_taken):
            answer = client.chat.completions.create(model="", messages=messages, tools=tools).choices[0].message
            messages += [answer, {"role": "tool", "content": "12"}]
        return answer.content

    by_rollout(monkeypatch, [call("add", a=7, b=5), "It is 12."], ["Hm, let me see. " + call("add", a=7), "13"])
    grader = {"type": "string_check", "operation": "eq", "reference": '{"a": 7, "b": 5}'}
    grader["input"] = "{{sample.output_tools[0].function.arguments}}"
    (tmp_path / "grader.json").write_text(json.dumps(grader))
    settings = RUN | {"agent": agent, "reward_funcs": str(tmp_path / "grader.json")}
    truetune.train(model=caller, data=SUM, output_dir=tmp_path / "run", **settings)
    assert sorted(played(tmp_path / "run")) == [(turns_taken, 0), (turns_taken, 1)]


def test_openenv(tiny_llama, tmp_path, monkeypatch):
    pytest.importorskip("openenv")
    by_rollout(monkeypatch, ["4", "2"], ["No", "1", "7"])  # the number is 2
    server = uvicorn.Server(uvicorn.Config(runpy.run_path(str(EXAMPLES / "openenv_guess.py"))["make_app"]()))
    with listen("127.0.0.1", 0, None) as listener:
        monkeypatch.setenv("GAME_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            agent = f"{EXAMPLES}/openenv_guess.py:play"
            truetune.train(model=tiny_llama, data=[{"seed": 1}], output_dir=tmp_path, agent=agent, **RUN)
        finally:
            server.should_exit = True
            thread.join()
    assert sorted(played(tmp_path)) == [(2, 1), (3, 0)]


@pytest.mark.skipif(not VERIFIERS.exists(), reason="verifiers needs an environment of its own: see .ci/run")
def test_verifiers(tiny_llama, tmp_path, monkeypatch):
    by_rollout(monkeypatch, ["Twelve.", "12"], ["Hm.", "13"])
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [str(VERIFIERS), str(EXAMPLES / "verifiers_sums.py")]
    truetune.train(model=tiny_llama, data=SUM, output_dir=tmp_path / "run", agent_command=command, **RUN)
    assert sorted(played(tmp_path / "run")) == [(2, 0), (2, 1)]


@pytest.mark.on_request
@pytest.mark.parametrize("seed", range(3))
def test_smollm2_learns_to_follow_the_key(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(ROOT)
    result = truetune.train(EXAMPLES / "keys.yaml", output_dir=tmp_path, seed=seed)
    assert step_lines(tmp_path)[0]["reward"] < 0.4 and result.eval["eval_reward"] > 0.6


def test_a_tree_of_ten_turns_has_under_a_third_of_the_tokens(tiny_llama):
    result = benchmark.main(["tree", "--model", tiny_llama, "--words", "3", "--max_completion_length", "4"])
    assert 3 * result["tree"]["tokens"] < result["plain loop"]["tokens"]
