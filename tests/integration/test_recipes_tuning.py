"""The two fine-tuning recipes, each on a tiny model of its architecture, with offline W&B and a Hub on loopback."""

import json
import math
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.architectures import save_family
from tests.helpers.oracle import sequences, sft_loss
from tests.helpers.tiny import pair_rows, sft_rows, step_lines, write_jsonl
from tests.unit.exporting.test_hub import hub  # noqa: F401
from tests.unit.reporting.test_trackers import wandb, wandb_history  # noqa: F401
from truetune.settings import build_settings

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.usefixtures("wandb")
def test_qlora_dpo_of_zephyr_gemma(tmp_path):
    recipe, run = RECIPES / "zephyr_gemma_qlora_dpo.yaml", tmp_path / "run"
    assert (build_settings(recipe).warmup_steps, build_settings(recipe).max_steps) == (100, 200)
    model, _ = save_family(tmp_path / "model", "gemma", max_position_embeddings=2048)
    data = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(16))
    result = truetune.train(recipe, model=model, data=data, output_dir=run, max_steps=4, warmup_steps=2, nproc=1)

    lines = step_lines(run)
    assert lines[0]["loss"] == pytest.approx(math.log(2)) and lines[-1]["loss"] < lines[0]["loss"]
    assert max(line["learning_rate"] for line in lines) == pytest.approx(5e-5) and result.settings.batch_size == 16
    assert "4-bit base" in dict(json.loads((run / "state.json").read_text())["summary"])["parameters"]
    ran = result.settings
    assert (ran.precision, ran.gradient_checkpointing, ran.bnb_4bit_use_double_quant) == ("bf16", True, False)
    config = AutoPeftModelForCausalLM.from_pretrained(run).peft_config["default"]
    assert (config.r, config.lora_alpha, config.lora_dropout, len(config.target_modules)) == (16, 16, 0.05, 7)
    logged = [line for file in run.glob("wandb/offline-run-*/*.wandb") for line in wandb_history(file)]
    assert [line["train/loss"] for line in logged if "train/loss" in line] == [line["loss"] for line in lines]


def test_sharded_sft_of_glm_flash(hub, tmp_path):  # noqa: F811
    model, own = save_family(tmp_path / "model", "glm4_moe_lite", max_position_embeddings=2048)
    roles = {"prompt": "user", "completion": "assistant"}
    chats = [{"messages": [{"role": roles[key], "content": text} for key, text in row.items()]} for row in sft_rows(16)]
    data, run = write_jsonl(tmp_path / "chats.jsonl", chats), tmp_path / "run"
    recipe = RECIPES / "glm_flash_sft.yaml"
    assert (build_settings(recipe).max_steps, build_settings(recipe).warmup_steps) == (100, 10)
    shrunk = {"device": "cpu", "nproc": 2, "max_steps": 3, "warmup_steps": 0}
    ran = truetune.train(recipe, model=model, data=data, output_dir=run, **shrunk).settings
    assert (ran.batch_size, ran.weight_decay, ran.save_steps) == (2 * 8, 0.01, 500)

    examples = sequences(model, data)
    before = sft_loss(own, examples).item()
    assert step_lines(run)[0]["loss"] == pytest.approx(before, rel=5e-3)
    (repo,) = hub.repos.values()
    assert repo["private"]
    for name, content in repo["files"].items():
        (tmp_path / "pulled").mkdir(exist_ok=True)
        (tmp_path / "pulled" / name).write_bytes(content)
    assert sft_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "pulled"), examples).item() < before - 0.01
