"""Agents on the real `openai` client, against a plain loop over their calls."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import openai
import psutil
import pytest
import torch

import truetune
from tests.helpers.oracle import assert_step_matches, load, log_prob
from tests.helpers.rollouts import SMALL, rollouts, weights
from tests.helpers.tiny import make_tokenizer, step_lines
from tests.helpers.vllm_stand_in import StandIn, serving
from tests.helpers.workers import train_on
from truetune.cli.main import main
from truetune.notices import recorded_notices
from truetune.rl.rollouts import source

pytest_plugins = ["tests.helpers.rollouts"]

ROWS = [{"animal": animal} for animal in ("cat", "dog", "bird", "stone")]
RUN = SMALL | {"data": ROWS, "batch_size": 2, "num_generations": 2, "max_completion_length": 6}
PROMPTS_GIVEN = []
HTTP = openai.DefaultHttpxClient()  # a new one costs more than a rollout


def user(text):
    return {"role": "user", "content": text}


def asker(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP, max_retries=0)

    def ask(messages, **options):
        choices = client.chat.completions.create(model="gpt-5", messages=messages, **options).choices
        return {"role": "assistant", "content": choices[0].message.content}

    ask.client = client
    return ask


def score(answer):
    return sum(answer["content"].encode()) % 101 / 100


def chat(row, base_url, api_key, turns=3):
    ask, messages = asker(base_url, api_key), []
    for _ in range(turns):
        messages.append(user(row["animal"]))
        messages.append(ask(messages))
    return sum(map(score, messages))


def busy(row, base_url, api_key):
    """It goes on, retries, trims, starts sub-agents in parallel, streams, stops early and is held to a schema."""
    ask = asker(base_url, api_key)
    messages = [user(row["animal"])]
    messages += [ask(messages, temperature=0, seed=1), user("runs")]
    ask(messages, temperature=0, seed=1)
    messages += [ask(messages, n=2), user("sleeps")]
    trimmed = ask([user("red"), *messages[3:]], max_tokens=3)
    with ThreadPoolExecutor() as pool:
        helpers = list(pool.map(ask, [[user("hill")], [user("hill")], messages]))
    given = ask.client.chat.completions.create(model="", messages=messages, extra_body={"return_token_ids": True})
    PROMPTS_GIVEN.append(given.prompt_token_ids)
    list(ask.client.chat.completions.create(model="", messages=[user("river")], stream=True, stop=list("aeiourst")))
    ask([user("slow")], extra_body={"structured_outputs": {"choice": ["#%&1", "#%&2"]}})
    return score(trimmed) + sum(map(score, helpers))


def plain_loss(model, logged, ratio=1.0):
    """GRPO's loss, a call at a time. What a grammar forced is no choice."""
    total = count = 0
    for line in logged:
        for call in line["calls"] if line["reward"] is not None else ():
            chosen = [at not in call["forced"] for at in range(len(call["completion_ids"]))]
            ids, trained = call["prompt_ids"] + call["completion_ids"], [False] * len(call["prompt_ids"]) + chosen
            own = log_prob(model, {"input_ids": ids, "trained": trained})
            sampled = sum(value for value, kept in zip(call["log_probs"], chosen, strict=True) if kept)
            assert own.item() == pytest.approx(sampled, abs=1e-3)
            total -= line["advantage"] * (sum(chosen) + own - own.detach())
            count += sum(chosen)
    return total / count


@pytest.fixture(scope="module")
def busy_run(policy, tmp_path_factory):
    run = tmp_path_factory.mktemp("busy")
    with recorded_notices() as notices:
        truetune.train(model=policy, output_dir=run, agent=busy, **RUN)
    return run, notices


def test_the_gradient_is_that_of_a_plain_loop_over_the_calls(busy_run, policy):
    run, _ = busy_run
    logged, model = rollouts(run), load(policy)
    assert [len(line["calls"]) for line in logged] == [11] * 4 and all(line["advantage"] for line in logged)
    assert all(line["calls"][-1]["forced"] for line in logged)
    assert_step_matches(run, policy, plain_loss(model, logged), model)
    (line,) = step_lines(run)
    calls = [call for each in logged for call in each["calls"]]
    assert line["tokens"] < sum(len(call["prompt_ids"] + call["completion_ids"]) for call in calls) / 2
    assert (line["agent_calls"], line["agent_failures"], line["rewards/agent"]) == (11, 0, line["reward"])


def test_a_repeated_answer_keeps_its_ids_and_a_retry_is_a_new_sample(busy_run):
    run, notices = busy_run
    tokenizer, respelled = make_tokenizer(), 0
    for first, second, third, fourth, trimmed, *_ in (line["calls"] for line in rollouts(run)):
        written = first["completion_ids"][:5]
        written = written[:-1] if len(first["completion_ids"]) < 6 else written
        assert second["prompt_ids"][: len(first["prompt_ids"]) + len(written)] == first["prompt_ids"] + written
        respelled += tokenizer.encode(tokenizer.decode(written)) != written
        assert second["prompt_ids"] == third["prompt_ids"] == fourth["prompt_ids"]
        assert len({tuple(call["completion_ids"]) for call in (second, third, fourth)}) == 3
        assert len(trimmed["completion_ids"]) <= 3
    assert respelled and all(line["calls"][-3]["prompt_ids"] in PROMPTS_GIVEN for line in rollouts(run))
    assert "agent's seed, temperature is not used" in "".join(each.text for each in notices)


def test_a_bias_forces_no_token_and_the_verdict_counts_failures(policy, tmp_path):
    has_updated = threading.Event()

    def agent(row, base_url, api_key):
        options = {"logit_bias": {70: 100}, "store": True, "service_tier": "flex"}
        answer = asker(base_url, api_key)([user(row["animal"])], **options)
        assert not (has_updated.is_set() and row["animal"].startswith("hard"))
        return score(answer)

    held_out = [{"animal": f"{kind} {number}"} for kind in ("easy", "hard") for number in range(8)]
    settings = RUN | {"eval_data": held_out, "callbacks": lambda _: has_updated.set()}
    truetune.train(model=policy, output_dir=tmp_path, agent=agent, **settings)
    assert all(set(line["completion_ids"]) != {70} for line in rollouts(tmp_path))
    failures = json.loads((tmp_path / "verdict.json").read_text())["metrics"]["agent_failures"]
    assert (failures["baseline"], failures["candidate"], failures["verdict"]) == (0, 0.5, "worse")


@pytest.mark.parametrize(("easy", "hard"), [(1.0, 0.5), (-1.0, -9.0)])
def test_failing_on_the_hard_rows_is_no_gain(policy, tmp_path, easy, hard):
    """The easy rows gain a little at each step. After steps 1 and 3, the agent crashes on the hard ones."""
    steps = [0]

    def agent(row, base_url, api_key):
        answer = asker(base_url, api_key)([user(row["animal"])])
        if row["animal"].startswith("hard"):
            assert steps[-1] % 2 == 0
            return hard + int(row["animal"][-1]) / 20
        return easy + steps[-1] / 100 if row["animal"].startswith("easy") else score(answer)

    def stop_once(line):
        steps.append(line["step"])
        return steps == [0, 1, 1, 2] and os.kill(os.getpid(), signal.SIGTERM)

    held_out = [{"animal": f"{kind} {number}"} for kind in ("easy", "hard") for number in range(6)]
    settings = RUN | {"model": policy, "agent": agent, "eval_data": held_out, "max_completion_length": 2}
    settings |= {"eval_steps": 1, "callbacks": stop_once, "load_best_model_at_end": True, "max_steps": 3}
    with pytest.raises(truetune.Interrupted):
        truetune.train(**settings, output_dir=tmp_path / "best")
    best = truetune.train(**settings, output_dir=tmp_path / "best")
    assert best.eval["step"] == json.loads((tmp_path / "best/verdict.json").read_text())["chosen_step"] == 2

    steps[:] = [0]
    last = truetune.train(**settings | {"load_best_model_at_end": False, "max_steps": 1}, output_dir=tmp_path / "last")
    verdict = json.loads((tmp_path / "last/verdict.json").read_text())
    lowest = min(hard, 0)
    assert verdict["failure_reward"] == lowest and verdict["metrics"]["reward"]["rows"] == 12
    assert verdict["metrics"]["reward"]["candidate"] == pytest.approx((easy + 0.01 + lowest) / 2)
    assert verdict["verdict"] != "better" and "Where the agent failed" in (tmp_path / "last/report.html").read_text()
    assert last.eval["eval_rewards/agent"] == pytest.approx(easy + 0.01)


def test_a_tree_that_is_too_large_for_one_pass_has_the_same_gradient(busy_run, policy, tmp_path, monkeypatch):
    divided, parts = [], source._parts
    monkeypatch.setattr(source, "_LARGEST_WHOLE_TREE", 0)
    monkeypatch.setattr(source, "_parts", lambda tree: divided.append(parts(tree)) or divided[-1])
    truetune.train(model=policy, output_dir=tmp_path, agent=busy, micro_batch_tokens=1, **RUN)
    assert max(map(len, divided)) > 1
    torch.testing.assert_close(weights(tmp_path), weights(busy_run[0]), rtol=0, atol=1e-5)


def test_an_agent_on_the_responses_api_makes_the_same_calls_as_on_chats(policy, tmp_path):
    def agent(row, base_url, api_key):
        client, items = asker(base_url, api_key).client, [user(row["animal"])]
        first = client.responses.create(model="", input=row["animal"])
        items += [*first.output, user(row["animal"])]
        with client.responses.stream(model="", input=items) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        for refused in ({"previous_response_id": first.id}, {"tools": [{"type": "web_search"}]}, {"input": [1]}):
            with pytest.raises(openai.BadRequestError):
                client.responses.create(**{"model": "", "input": "cat"} | refused)
        return sum(score(user(text)) for text in (row["animal"], first.output_text, row["animal"], *deltas))

    truetune.train(model=policy, output_dir=tmp_path / "responses", agent=agent, **RUN)
    truetune.train(model=policy, output_dir=tmp_path / "chats", agent=partial(chat, turns=2), **RUN)
    assert choices(tmp_path / "responses") == choices(tmp_path / "chats")


def test_inspect_says_that_the_prompts_are_the_agents(policy):
    assert "makes its own prompts" in truetune.inspect(model=policy, data=ROWS, agent=chat).problems()[-1]


def test_the_report_shows_every_call(busy_run):
    page = (busy_run[0] / "report.html").read_text()
    assert page.count("call 11") >= 4 and "river" in page and "&lt;|im_start|&gt;" in page


LONG = RUN | {"agent": f"{__name__}:chat", "max_steps": 4, "num_iterations": 2, "learning_rate": 0.1, "lora_r": 4}
LONG |= {"eval_fraction": 0.25, "batch_size": 3}


def choices(run):
    return [[line["reward"], *(call["completion_ids"] for call in line["calls"])] for line in rollouts(run)]


@pytest.fixture(scope="module")
def whole(policy, tmp_path_factory):
    return truetune.train(model=policy, output_dir=tmp_path_factory.mktemp("whole"), **LONG)


def test_two_sharded_ranks_equal_one(whole, policy, tmp_path):
    result = train_on(2, model=policy, output_dir=tmp_path, fsdp=True, **LONG)
    assert choices(tmp_path) == choices(whole.output_dir) and result.eval == whole.eval
    torch.testing.assert_close(weights(tmp_path), weights(whole.output_dir), rtol=0, atol=1e-5)


def test_a_run_resumes_within_a_batch(whole, policy, tmp_path):
    def stop(line):
        return line["step"] == 1 and os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(truetune.Interrupted):
        truetune.train(model=policy, output_dir=tmp_path, callbacks=stop, **LONG)
    assert main(["train", str(tmp_path / "run.yaml")]) == 0
    assert choices(tmp_path) == choices(whole.output_dir)
    torch.testing.assert_close(weights(tmp_path), weights(whole.output_dir), rtol=0, atol=1e-6)
    with pytest.raises(truetune.InputError, match="agent names code"):
        truetune.evaluate(tmp_path)
    assert truetune.evaluate(tmp_path, trust_remote_code=True)["eval_reward"] == whole.eval["eval_reward"]


def test_an_agent_samples_from_vllm(policy, tmp_path):
    with serving(StandIn(policy)) as url:
        truetune.train(model=policy, output_dir=tmp_path, agent=chat, vllm_server_base_url=url, **RUN)
    model = load(policy)
    assert_step_matches(tmp_path, policy, plain_loss(model, rollouts(tmp_path)), model)


def test_a_slow_rollout_holds_up_no_other_and_each_has_its_own_key(policy, tmp_path):
    others_done, given, ended, refused = threading.Semaphore(0), [], [], []

    def wait_until_ended(base_url, api_key):
        client, deadline = asker(base_url, api_key).client, time.monotonic() + 60
        with suppress(openai.AuthenticationError):
            while time.monotonic() < deadline and client.models.list():
                time.sleep(0.05)

    async def agent(row, base_url, api_key):
        given.append((base_url, api_key))
        if row["animal"] == "cat":
            assert await asyncio.to_thread(others_done.acquire, timeout=60)
            await asyncio.to_thread(wait_until_ended, *ended[0])
            for url, key in [(base_url, ended[0][1]), ended[0]]:
                with pytest.raises(openai.AuthenticationError) as refusal:
                    await asyncio.to_thread(asker(url, key), [user("cat")])
                refused.append(refusal)
        await asyncio.to_thread(chat, row, base_url, api_key)
        if row["animal"] == "dog":
            ended.append((base_url, api_key))
            others_done.release()
        return f"It is a {row['animal']}."

    truetune.train(model=policy, output_dir=tmp_path, agent=agent, reward_funcs="regex:a dog", **RUN)
    assert [(line["completion"], line["reward"]) for line in rollouts(tmp_path)][1:3] == [
        ("It is a cat.", 0),
        ("It is a dog.", 1),
    ]
    assert len(refused) == 4 and len({part for pair in given for part in pair}) == 8
    assert not any(key in file.read_text(errors="replace") for file in tmp_path.glob("*.*") for _, key in given)


def test_slow_sync_tools_of_async_agents_all_run_at_once(policy, tmp_path):
    everyone = threading.Barrier(34, timeout=60)  # asyncio's own pool has 32 threads at most

    async def agent(row, base_url, api_key):
        await asyncio.to_thread(everyone.wait)
        return await asyncio.to_thread(chat, row, base_url, api_key, turns=1)

    settings = RUN | {"batch_size": 1, "num_generations": 34, "max_completion_length": 1}
    truetune.train(model=policy, output_dir=tmp_path, agent=agent, **settings)
    assert step_lines(tmp_path)[0]["agent_failures"] == 0


@pytest.mark.parametrize("field", [{"logit_bias": {100257: -100}}, {"temperature": -1}, {"presence_penalty": 3}])
def test_what_serve_would_refuse_does_not_train(policy, tmp_path, field):
    def agent(base_url, api_key):
        return score(asker(base_url, api_key)([user("cat")], **field))

    with pytest.raises(truetune.RunError, match=f"400 - {next(iter(field))}"):
        truetune.train(model=policy, output_dir=tmp_path, agent=agent, **RUN)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_function_that_fails_is_stopped_counted_and_not_trained(policy, tmp_path):
    children, threads = [], []

    def agent(row, base_url, api_key):
        kind = row["animal"]
        reward = 1.0 if kind == "silent" else chat(row, base_url, api_key, turns=9 if kind == "chatty" else 1)
        if kind in ("crashes", "hangs"):
            children.append(subprocess.Popen(["sleep", "60"]))
            threads.append(threading.current_thread())
        while kind == "hangs":
            time.sleep(0.01)
        return {"cat": reward, "silent": reward, "text": "1", "nan": float("nan")}[kind]

    rows = [{"animal": kind} for kind in ("cat", "crashes", "hangs", "silent", "chatty", "text", "nan")]
    settings = RUN | {"model": policy, "data": rows, "batch_size": 7, "agent": agent}
    settings |= {"agent_timeout": 8, "max_agent_calls": 4}
    with recorded_notices() as notices:
        truetune.train(**settings, output_dir=tmp_path / "run", max_agent_failures=0.9)
    logged, model = rollouts(tmp_path / "run"), load(policy)
    causes = [
        "KeyError: 'crashes' (test_agents.py line",
        "agent_timeout, 8",
        "no call",
        "max_agent_calls",
        "'1'",
        "nan",
    ]
    for line, cause in zip(logged[2::2], causes, strict=True):
        assert cause in line["failure"] and (line["reward"], line["advantage"]) == (None, 0)
    assert [each.code for each in notices].count("agent_failed") == 5
    assert step_lines(tmp_path / "run")[0]["agent_failures"] == pytest.approx(6 / 7)
    assert_step_matches(tmp_path / "run", policy, plain_loss(model, logged), model)
    assert [child.wait(5) for child in children] == [-signal.SIGKILL] * 4
    assert not any(thread.is_alive() for thread in threads)
    assert "KeyError" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(truetune.RunError, match=r"failed in 4 of 6 rollouts. On .* line 2, the agent raised KeyError"):
        truetune.train(**settings | {"data": [rows[0], rows[1], rows[3]], "batch_size": 3}, output_dir=tmp_path / "end")


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
kind = json.load(sys.stdin)["animal"]
body = json.dumps({"messages": [{"role": "user", "content": kind}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
answer = json.load(urllib.request.urlopen(request))
child = subprocess.Popen(["sleep", "60"], start_new_session=kind == "hangs")  # it holds the pipes open
with open(sys.argv[1], "a") as file:
    print(child.pid, file=file)
print("a log line\\n" * 100_000)
if kind == "hangs":
    time.sleep(60)
print("done" if kind == "prints" else sum(answer["choices"][0]["message"]["content"].encode()))
sys.exit("no such file" if kind == "crashes" else 0)
"""


def test_a_command_gets_its_row_and_is_stopped_with_its_children(policy, tmp_path):
    script = tmp_path / "my agent.py"
    script.write_text(PROGRAM)
    rows = [{"animal": kind} for kind in ("cat", "crashes", "hangs", "prints")]
    command = [sys.executable, "-S", str(script), str(tmp_path / "pids")]
    settings = RUN | {"model": policy, "data": rows, "batch_size": 4, "output_dir": tmp_path / "run"}
    settings |= {"agent_timeout": 8, "max_agent_failures": 0.8}
    truetune.train(**settings, agent_command=command)
    logged, model = rollouts(tmp_path / "run"), load(policy)
    assert [line.get("failure") for line in logged[::2]] == [
        None,
        "exited with status 1: no such file",
        "took more than agent_timeout, 8 seconds",
        "printed 'done' as its last line, which is not JSON",
    ]
    assert logged[0]["prompt"] == json.dumps(rows[0])
    assert_step_matches(tmp_path / "run", policy, plain_loss(model, logged), model)
    assert [is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()] == [True] * 8
    with pytest.raises(truetune.InputError, match="agent_command names code"):
        truetune.evaluate(tmp_path / "run")
    script.write_text(PROGRAM + "print(1)")
    with pytest.raises(truetune.InputError, match="has changed"):
        truetune.train(**settings | {"max_steps": 2}, agent_command=shlex.join(command))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": lambda row: 1}, "takes no base_url"),
        ({"agent": lambda base_url, question: 1}, "needs `question`"),
        ({"agent": [chat, busy]}, "one function"),
        ({"agent": chat, "agent_command": "true"}, "cannot be used together"),
        ({"agent": chat, "tools": score}, "runs its own tools"),
        ({"agent_command": "no-such-program x"}, "not a program"),
        ({"agent_command": "python 'open"}, "No closing quotation"),
    ],
)
def test_a_mistake_is_found_before_training(policy, settings, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.inspect(model=policy, data=ROWS, **settings)
