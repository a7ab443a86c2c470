"""What a user sees at the command line."""

import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.tiny import pair_rows, read_jsonl, sft_rows, write_jsonl
from truetune.cli.main import main
from truetune.settings import build_settings


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("rows.jsonl", sft_rows(20))


def test_a_run_tells_what_it_does_and_leaves_what_it_promises(tiny_llama, tmp_path, capsys):
    assert main(f"train --model {tiny_llama} --data rows.jsonl --lora_r 4".split()) == 0
    out, err = capsys.readouterr()
    for label in ("model", "parameters", "objective", "rows", "tokens", "steps", "device", "precision"):
        assert re.search(rf"^  {label} ", err, re.MULTILINE)
    assert re.search(r"^step 2/2  loss \d\.\d{4}  [\d,]+ tokens/s  0:00 left$", err, re.MULTILINE)
    assert "\x1b" not in err
    (run,) = (tmp_path / "runs").iterdir()
    assert f"truetune chat runs/{run.name}" in out
    keys = {"step", "loss", "grad_norm", "learning_rate", "tokens", "trained_tokens", "seconds"}
    assert [keys <= line.keys() for line in read_jsonl(run / "metrics.jsonl")] == [True, True]
    resolved = build_settings(run / "run.yaml")
    assert (resolved.objective, resolved.batch_size, resolved.max_length) == ("sft", 16, 512)

    assert main(f"eval --model {run} --data rows.jsonl".split()) == 0
    assert {"step", "eval_loss", "eval_perplexity"} <= json.loads(capsys.readouterr().out).keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--data bad.jsonl", r"bad\.jsonl.* 2"),
        ("--data rows.jsonl --model ./nowhere", "nowhere does not exist"),
        ("--data rows.jsonl --max_length 9999", "512 positions"),
        ("--data rows.jsonl --eval_steps 2", "eval_data"),
        ("--data rows.jsonl --device tpu", "tpu"),
        ("--data rows.jsonl --lora_r 2 --lora_target_modules nothing", "nothing"),
        ("--data rows.jsonl --lr_scheduler_type warmup_stable_decay --decay_steps 50", "decay_steps"),
        ("--data rows.jsonl --warmup_ratio 1.0", "below 1"),
        ("--data rows.jsonl --seed 99999999999999999999999", "seed"),
        ("", "--data is missing"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_no_run(tiny_llama, tmp_path, capsys, arguments, message):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": \n')
    assert main(f"train --model {tiny_llama} --output_dir runs/new {arguments}".split()) == 2
    out, err = capsys.readouterr()
    assert re.search(f"^error: .*{message}", err, re.MULTILINE)
    assert not out
    assert not (tmp_path / "runs").exists()


def answer(loader, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "cat"}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        output = loader.from_pretrained(folder).generate(**prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


def test_plain_libraries_load_sft_then_dpo_and_the_model_stops(tiny_llama):
    write_jsonl("one.jsonl", [{"prompt": "cat", "completion": "red dog"}])
    write_jsonl("pairs.jsonl", pair_rows(8))
    assert main(f"train --model {tiny_llama} --data one.jsonl --max_steps 40 --lr 1e-2 --output_dir full".split()) == 0
    assert answer(AutoModelForCausalLM, "full") == "red dog<|im_end|>"

    write_jsonl("two.jsonl", [{"prompt": "cat", "completion": "dog"}] * 2 + [{"prompt": "a", "completion": " dog"}])
    assert main("train --model full --data two.jsonl --lora_r 8 --max_steps 60 --lr 2e-2 --output_dir sft".split()) == 0
    assert main("train --model sft --data pairs.jsonl --lora_r 8 --output_dir dpo".split()) == 0
    assert answer(AutoPeftModelForCausalLM, "dpo") == answer(AutoPeftModelForCausalLM, "sft") == "dog<|im_end|>"
