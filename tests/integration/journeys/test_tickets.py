"""From a spreadsheet of tickets to a 4-bit router in llama.cpp, by the manual's commands."""

import csv
import json
import random
import re
import shlex
from pathlib import Path

import pytest

from tests.helpers.local_servers import llama_server, program
from tests.helpers.tiny import save_model
from truetune.cli.main import main

pytest.importorskip("gguf")
pytest.importorskip("optuna")

TOPICS = {"billing": ["invoice", "refund"], "shipping": ["parcel", "courier"], "account": ["password", "login"]}
OPENINGS = ["Help, my", "About the", '"Urgent":', "Où est mon", "Hello,\nthe", "Still no"]
SETTINGS = """
model: base
data: tickets.csv
eval_data: held_out.csv
system_prompt: "Route it."
lora_r: 8
batch_size: 8
max_steps: 32
output_dir: runs/router
"""


def write_tickets(file, count, seed, wrong=0):
    """Model-written rows, as a spreadsheet saves them. The first few have a `wrong` label, which no model can give."""
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        topic, other = rng.sample(list(TOPICS), 2)
        text = f"{rng.choice(OPENINGS)} {rng.choice(TOPICS[topic])}"
        rows.append({"Id": number, "Ticket": text, "Label": other if number < wrong else topic})
    with Path(file).open("w", newline="", encoding="utf-8-sig") as output:
        writer = csv.DictWriter(output, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return rows


def served_label(call, ticket):
    """Ask as a stranger does, with no system prompt."""
    reply = call("/v1/chat/completions", messages=[{"role": "user", "content": ticket}], temperature=0, max_tokens=12)
    return reply["choices"][0]["message"]["content"]


def test_the_served_router_has_the_verdicts_accuracy(tmp_path, monkeypatch, capsys):
    def run(command, status=0):
        found = main(shlex.split(command))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    programs = Path(program("llama-quantize")).parent
    monkeypatch.chdir(tmp_path)
    save_model("base", hidden_size=256, intermediate_size=256, num_hidden_layers=1)  # q4_k needs rows of 256
    write_tickets("tickets.csv", 96, seed=0)
    held_out = write_tickets("held_out.csv", 30, seed=1, wrong=3)
    Path("run.yaml").write_text(SETTINGS)

    assert "--columns text=NAME,label=NAME" in run("inspect run.yaml", status=2)
    swept = run("sweep run.yaml --columns text=Ticket --over learning_rate=1e-6,1e-2 --trials 2")
    best = re.search(r"best run +(.*)", swept)[1]
    verdict = json.loads(run(f"compare {best} --json --max_completion_length 12"))
    accuracy = verdict["metrics"]["accuracy"]
    assert (verdict["verdict"], accuracy["candidate"]) == ("better", pytest.approx(27 / 30))

    options = f"--to gguf --format gguf --dtype q4_k_m --llama_cpp {programs}"
    assert f"the best is runs/router/{Path(best).name}" in run(f"export runs/router {options}", status=2)
    exported = run(f"export {best} {options}")

    with llama_server(tmp_path / "gguf/model-q4_k_m.gguf") as call:
        verified = json.loads(run(f"verify {best} --url {call.url} --json"))
        compared = json.loads(run(f"compare {best} {call.url} --json --max_completion_length 12"))
        right = sum(served_label(call, row["Ticket"]) == row["Label"] for row in held_out)

    same = [check["name"] for check in verified["checks"] if check["outcome"] == "same"]
    assert same == ["prompt", "system prompt", "stop token", "answers"]
    low, high = accuracy["interval"]
    assert 0 < low <= right / 30 - accuracy["baseline"] <= high
    assert compared["metrics"]["reward"]["candidate"] == pytest.approx(right / 30)
    assert f"27 as trained, {right} as exported, of 30" in exported
