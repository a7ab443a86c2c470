"""The first run of docs/rl.md and the GSM8K recipe, on a tiny model."""

import re
import shlex
from pathlib import Path

import truetune
from tests.helpers.tiny import read_jsonl, step_lines
from truetune.cli.main import main

ROOT = Path(__file__).parents[3]


def test_the_first_run_runs(tiny_llama, tmp_path, monkeypatch):
    text = (ROOT / "docs/rl.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_llama)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    block = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[0].replace("--max_steps 40", "--max_steps 1")
    for command in block.replace("\\\n", "").splitlines():
        assert main([*shlex.split(command)[1:], "--device", "cpu"]) == 0
    assert {"rewards/correct", "rewards/brief"} < step_lines(tmp_path / "runs/sums")[0].keys()


def test_the_gsm8k_recipe_runs(tiny_llama, shared_data, tmp_path):
    rows, recipe = read_jsonl(shared_data / "gsm8k_test.jsonl")[1:4], ROOT / "recipes/gsm8k_grpo.yaml"
    settings = {"data": rows[:1], "eval_data": rows[2:], "dataset_config": None, "max_completion_length": 4, "nproc": 1}
    result = truetune.train(recipe, model=tiny_llama, output_dir=tmp_path, max_steps=1, warmup_steps=0, **settings)
    assert truetune.evaluate(recipe, model=tmp_path, **settings)["eval_reward"] == result.eval["eval_rewards/math"]
