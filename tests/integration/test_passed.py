"""Rows and models that are passed from Python stay with the run that needs them, and not in the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.tiny import sft_rows
from truetune.config import build_config

PLAIN = {"precision": "fp32", "fast_paths": False, "device": "cpu"}
WRITER = """
import os, sys
from truetune import passed
for name in sys.argv[2:]:
    passed.reserve("rows", name).write_text("rows")
print("written", flush=True)
if sys.argv[1] == "wait":
    sys.stdin.read()
if sys.argv[1] == "die":
    os._exit(1)
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def changed(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data += 1
    return model


def test_a_run_needs_no_cache_and_can_move(tiny_llama, tmp_path, cache):
    settings = {"data": sft_rows(4), "eval_data": sft_rows(2, 1), "lora_r": 2, "output_dir": tmp_path / "run"} | PLAIN
    truetune.train(model=changed(tiny_llama), max_steps=1, **settings)
    for _ in range(2):  # the same call goes on with the run, and then finds it finished
        result = truetune.train(model=changed(tiny_llama), max_steps=2, **settings)
    config = build_config(tmp_path / "run" / "run.yaml")
    for path in (config.model.name, config.data.data[0].path, config.data.eval_data[0].path):
        assert Path(path).parent == tmp_path / "run" / "inputs"
    for kind in ("rows", "models"):
        shutil.rmtree(cache / kind)
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run").model.model.norm.weight.mean() == 2

    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert truetune.evaluate(moved)["eval_loss"] == pytest.approx(result.eval["eval_loss"], rel=1e-5)
    assert truetune.train(moved / "run.yaml", max_steps=3).steps == 3


def test_a_saved_adapter_keeps_its_base(tiny_llama, tmp_path, cache):
    trainer = truetune.Trainer(model=changed(tiny_llama), lora_r=2, **PLAIN)
    folder = trainer.save(tmp_path / "adapter")
    shutil.rmtree(cache / "models")
    assert peft.AutoPeftModelForCausalLM.from_pretrained(folder).model.model.norm.weight.mean() == 2


def test_a_refused_call_leaves_nothing(tiny_llama, tmp_path, cache):
    with pytest.raises(truetune.InputError):
        truetune.train(model=changed(tiny_llama), data=[{"neither": 1}], output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_cache_holds_them_only_while_a_process_uses_them(cache):
    def write(ending, *names):
        command = [sys.executable, "-c", WRITER, ending, *names]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ)
        assert process.stdout.readline() == b"written\n"
        if ending != "wait":
            process.communicate()
        return process

    def held():
        return sorted(file.name for file in (cache / "rows").iterdir())

    (cache / "rows").mkdir(parents=True)
    (cache / "rows" / "released").write_text("rows")
    waiting = write("wait", "shared")
    write("end", "shared", "own", "released")
    assert held() == ["released", "shared"]
    write("die", "left")
    assert held() == ["left", "released", "shared"]
    waiting.communicate()
    assert held() == ["released"]
