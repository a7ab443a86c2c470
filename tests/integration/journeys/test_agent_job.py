"""An OpenAI reinforcement job and an unchanged agent: training, a kill, a resume, a verdict, and serving."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.helpers.local_servers import free_port
from tests.helpers.rollouts import weights
from tests.helpers.tiny import WORDS, save_model, step_lines, write_jsonl
from tests.integration.rl.test_agents import choices
from truetune.cli.main import main
from truetune.endpoint import Endpoint, EndpointError

# As most templates do, it knows no developer. The agent sends none of its rows' system messages.
TEMPLATE = (
    "{% for m in messages if m.role != 'developer' %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTES = "def grade(sample, item):\n    return sum(sample['output_text'].encode()) / 1000\n"
GRADERS = {
    "named": {
        "type": "string_check",
        "input": "{{sample.output_text}}",
        "reference": "{{item.word}}",
        "operation": "like",
    },
    "bytes": {"type": "python", "source": BYTES},
}
JOB = {
    "model": "o4-mini-2025-04-16",
    "training_file": "file-train",
    "validation_file": "file-valid",
    "method": {
        "type": "reinforcement",
        "reinforcement": {
            "grader": {"type": "multi", "name": "desk", "graders": GRADERS, "calculate_output": "named + bytes"},
            "hyperparameters": {"n_epochs": 1, "batch_size": 2, "reasoning_effort": "medium"},
        },
    },
}
AGENT = """
import os, time
from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()
OPTIONS = {"model": "o4-mini", "reasoning_effort": "low", "store": True, "temperature": 0, "max_completion_tokens": 4}

def look_up(word):
    while word == os.environ.get("HANGS_ON"):
        time.sleep(0.1)
    return word

def answer(row, base_url=None, api_key=None):
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    messages = row["messages"][-1:]
    first = client.chat.completions.create(messages=messages, **OPTIONS).choices[0].message
    # It drops its first answer. A random model's would have other ids when served, where it is tokenized again.
    messages += [{"role": "assistant", "content": "a"}, {"role": "user", "content": look_up(row["word"])}]
    return first.content + client.chat.completions.create(messages=messages, **OPTIONS).choices[0].message.content
"""
TRAIN = (
    "train job.json --model model --agent desk.py:answer --lora_r 4 --learning_rate 0.03 --num_generations 4".split()
)
TRAIN += "--shuffle false --save_steps 1 --precision fp32 --output_dir".split()


def rows(words, role):
    instruction = {"role": role, "content": "be quick"}
    return [{"messages": [instruction, {"role": "user", "content": f"the {word}"}], "word": word} for word in words]


@contextmanager
def running(arguments, until, **variables):
    """Start a command, wait for something, and kill the command after the block."""
    with Path("log").open("w") as log:
        command = [sys.executable, "-m", "truetune", *arguments]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
    try:
        deadline = time.monotonic() + 600
        while not until():
            assert process.poll() is None and time.monotonic() < deadline, Path("log").read_text()
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()
    assert process.returncode == -signal.SIGKILL


def is_up(url):
    with suppress(EndpointError):
        return Endpoint(url, "url", retries=0).models()
    return False


def test_the_journey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_model("model", tie_word_embeddings=False, initializer_range=0.4)  # so its greedy answers differ
    AutoTokenizer.from_pretrained("model", chat_template=TEMPLATE).save_pretrained("model")
    Path("job.json").write_text(json.dumps(JOB))
    Path("desk.py").write_text(AGENT)
    write_jsonl("file-train.jsonl", rows(WORDS[:8], "system"))
    held_out = rows(WORDS[8:14], "developer")
    write_jsonl("file-valid.jsonl", held_out)

    with running([*TRAIN, "run"], until=Path("run/checkpoints/step-2/progress.json").exists, HANGS_ON=WORDS[4]):
        pass
    assert main([*TRAIN, "run"]) == 0
    assert "Resuming after step 2." in "".join(capsys.readouterr())
    assert main([*TRAIN, "whole"]) == 0
    assert choices("run") == choices("whole") and all(line["grad_norm"] for line in step_lines("run"))
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=1e-6)

    verdict = json.loads(Path("run/verdict.json").read_text())
    assert (verdict["metric"], verdict["rows"]) == ("reward", 6) and verdict["metrics"]["reward"]["difference"]
    assert main(["compare", "run"]) == 2
    assert "Give --reward_funcs and --agent" in " ".join(capsys.readouterr().err.split())
    assert main(["compare", "run", "--reward_funcs", "job.json", "--agent", "desk.py:answer", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["reward"] == verdict["metrics"]["reward"]

    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    with running(["serve", "run", "--port", str(port), "--precision", "fp32"], until=lambda: is_up(url)):
        served = list(map(runpy.run_path("desk.py")["answer"], held_out))
    assert len(set(served)) > 1
    assert served == [
        row["answer"] for row in json.loads(Path("run/scores/result.json").read_text())["evaluation"]["rows"].values()
    ]
