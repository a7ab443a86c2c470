"""What commit 46ac0d5 wrote still opens, and the programs that its docs show still run.

The folders and figures come from that release itself: see tests/fixtures/released_46ac0d5/write.py. Only public names
are used here, so that the package can change behind them.
"""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import truetune
from tests.helpers.tiny import read_jsonl, step_lines
from truetune.settings import Settings, build_settings, to_plain

RELEASED = Path(__file__).parents[1] / "fixtures" / "released_46ac0d5"
PLACEHOLDER = b"__RELEASED__"
FIGURES = json.loads((RELEASED / "figures.json").read_text())
RUNS = FIGURES["runs"]
ON_CPU = {"device": "cpu", "precision": "fp32"}
QUESTION = [{"role": "user", "content": "the red cat"}]
ROWS = [{"prompt": "the red cat", "completion": "sings under a stone"}]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A copy of the released files, as the current folder."""
    root = shutil.copytree(RELEASED / "workspace", tmp_path / "workspace")
    for file in root.rglob("*"):
        has_checksum = file.parent.name.startswith("step-")
        if file.suffix in (".json", ".jsonl", ".yaml", ".md", ".html") and not has_checksum:
            file.write_bytes(file.read_bytes().replace(PLACEHOLDER, bytes(root)))
    monkeypatch.chdir(root)
    return root


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    found = load_file(file)
    for key in [key for key in found if ".modules_to_save." in key]:  # a score layer now has a second name
        assert torch.equal(found.pop(key), found["base_model.model.score.weight"])
    return found


def plain_model(folder, kind=AutoModelForCausalLM, **options):
    if Path(folder, "adapter_config.json").exists():
        return PeftModel.from_pretrained(kind.from_pretrained("base", **options), folder).eval()
    return kind.from_pretrained(folder).eval()


@torch.no_grad()
def logits(model, ids=tuple(range(3, 384, 13))):
    return model(input_ids=torch.tensor([ids])).logits[0]


def train_again(folder, **settings):
    on_one_process = {"fsdp": False, "nproc": 1} if "sharded" in str(folder) else {}
    return truetune.train(Path(folder, "run.yaml"), **on_one_process, **settings)


def assert_ends_as_released(folder, released):
    curve = [{key: line[key] for key in ("step", "loss", "grad_norm")} for line in step_lines(folder)]
    assert curve == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in released["steps"]]
    norms = {key: value.norm().item() for key, value in weights(folder).items()}
    assert norms == pytest.approx(released["norms"], rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_released_result(workspace, name):
    folder = workspace / f"runs/{name}-stopped"
    before = step_lines(folder)
    train_again(folder)
    assert len(before) == 2 and step_lines(folder)[:2] == before  # with their seconds, so they were not run again
    assert_ends_as_released(folder, RUNS[name])
    finished = weights(f"runs/{name}-finished")
    torch.testing.assert_close(weights(folder), finished, rtol=0, atol=1e-4)  # a step moves up to 1e-2


def test_a_resumed_run_reads_its_stored_teacher(workspace):
    stored = {file: file.stat().st_ino for file in workspace.glob("runs/distill-stopped/teacher/*")}
    train_again("runs/distill-stopped")
    assert stored and {file: file.stat().st_ino for file in workspace.glob("runs/distill-stopped/teacher/*")} == stored


def test_a_finished_run_is_extended_as_released(workspace):
    train_again("runs/prompted-finished", max_steps=7)
    assert_ends_as_released("runs/prompted-finished", FIGURES["extension"])


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_and_evaluates_as_released(workspace, name):
    folder = workspace / f"runs/{name}-finished"
    metrics = read_jsonl(folder / "metrics.jsonl")
    result = train_again(folder)
    assert (result.output_dir, result.steps, result.metrics) == (folder, 5, metrics)
    # That release left a run's system prompt out of an evaluation.
    found = truetune.evaluate(model=folder, **RUNS[name]["evaluated_on"], system_prompt="", **ON_CPU)
    expected = RUNS[name]["evaluation"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_finished_run_is_evaluated_with_its_system_prompt(workspace):
    folder = workspace / "runs/prompted-finished"
    own = [line["eval_loss"] for line in read_jsonl(folder / "metrics.jsonl") if "eval_loss" in line][-1]
    found = truetune.evaluate(model=folder, data="held_out.jsonl", **ON_CPU)
    assert found["eval_loss"] == pytest.approx(own, rel=1e-4)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("reward", "quantized")])
def test_a_finished_run_exports_and_answers_as_plain_libraries_do(workspace, name):
    folder = f"runs/{name}-finished"
    result = truetune.export(folder, "merged", dtype="fp32")
    merged = logits(plain_model("merged"))
    assert result.drift.kl < 1e-6
    torch.testing.assert_close(merged, logits(plain_model(folder)), rtol=0, atol=1e-5)
    assert (merged - logits(plain_model("base"))).abs().max() > 1e-3
    assert truetune.Chat(folder, device="cpu").answer(QUESTION, max_new_tokens=6) == RUNS[name]["answer"]


def test_a_quantised_run_exports_and_answers(workspace):
    folder = "runs/quantized-finished"
    assert truetune.export(folder, "merged", dtype="fp32", dequantize=True).drift.kl < 1e-6
    found = truetune.evaluate(model="merged", data="held_out.jsonl", **ON_CPU)["eval_loss"]
    assert found == pytest.approx(RUNS["quantized"]["evaluation"]["eval_loss"], rel=1e-4)
    assert truetune.Chat(folder, device="cpu").answer(QUESTION, max_new_tokens=6) == RUNS["quantized"]["answer"]


def test_a_reward_model_exports_and_scores_as_its_docs_show(workspace):
    truetune.export("runs/reward-finished", "merged", dtype="fp32")
    model = AutoModelForSequenceClassification.from_pretrained("merged")
    tokenizer = AutoTokenizer.from_pretrained("merged")
    chat = tokenizer.apply_chat_template([*QUESTION, {"role": "assistant", "content": "red"}], return_tensors="pt")
    adapted = plain_model("runs/reward-finished", AutoModelForSequenceClassification, num_labels=1)
    torch.testing.assert_close(model(**chat).logits[0, 0], adapted(**chat).logits[0, 0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["prompted", "sharded"])
def test_a_checkpoint_of_a_stopped_run_exports(workspace, name):
    truetune.export(f"runs/{name}-stopped/checkpoints/step-2", to="merged")
    trained = logits(plain_model("merged"))
    for other in ("base", f"runs/{name}-finished"):
        assert (trained - logits(plain_model(other))).abs().max() > 1e-3


def test_a_checkpoint_that_was_written_as_a_model_evaluates_as_released(workspace):
    found = truetune.evaluate(
        model="runs/prompted-finished/checkpoints/step-5", data="held_out.jsonl", system_prompt="", **ON_CPU
    )
    assert found["eval_loss"] == pytest.approx(FIGURES["checkpoint_evaluation"]["eval_loss"], rel=1e-4)


def test_generate_goes_on_with_its_file(workspace):
    released = FIGURES["generate"]
    assert len(read_jsonl("answers.jsonl")) == 3
    truetune.generate(**released["settings"], output_file="answers.jsonl")
    found = read_jsonl("answers.jsonl")
    assert [{key: line[key] for key in old} for line, old in zip(found, released["lines"], strict=True)] == released[
        "lines"
    ]


def test_the_names_of_the_package_and_of_the_settings_stay():
    surface = FIGURES["surface"]
    assert all(callable(getattr(truetune, name)) for name in surface["package"])
    assert set(surface["settings"]) - set(to_plain(Settings())) == {"cuda_graphs"}
    assert build_settings(cuda_graphs=True) == build_settings()  # it is still taken, with a notice
    assert build_settings(lr=0.5).learning_rate == 0.5 and surface["aliases"]["lr"] == "learning_rate"


def test_the_documented_run_on_rows_with_a_loss_and_callbacks(workspace):
    def focal_loss(log_probs, inputs):
        return -((1 - log_probs.exp()) ** 2 * log_probs).sum()

    lines = []
    callbacks = [lines.append, lambda line: line["step"] == 2]
    settings = {"model": "base", "data": ROWS, "lora_r": 2, "max_steps": 5, "sample_max_new_tokens": 2}
    result = truetune.train(**settings, output_dir="runs/sums", loss=focal_loss, callbacks=callbacks)
    assert (result.output_dir.resolve(), result.steps) == (workspace / "runs/sums", 2)
    assert result.loss == lines[1]["loss"]


def test_the_documented_loop(workspace):
    def policy_gradient(log_probs, inputs):
        return -(log_probs * inputs["advantage"]).sum()

    trainer = truetune.Trainer(model="base", lora_r=2, **ON_CPU)
    (before,) = trainer.log_probs(ROWS)
    assert trainer.forward_backward(ROWS)["loss"] == pytest.approx(-before.mean().item(), rel=1e-5)
    assert trainer.optim_step(learning_rate=1e-2)["grad_norm"] > 0
    assert trainer.log_probs(ROWS)[0].sum() > before.sum()

    sampled = [{"input_ids": [1, 52, 9, 2], "completion_mask": [0, 0, 1, 1], "advantage": [0, 0, 0.5, 0.5]}]
    trainer.forward_backward(sampled, loss=policy_gradient)
    trainer.optim_step(learning_rate=1e-5)
    lines = trainer.sample(["Name a colour."], num_generations=2, max_completion_length=4)
    assert len(lines) == 2 and lines[0].keys() >= {"row", "prompt_ids", "completion", "completion_ids", "finished"}

    trainer.save("runs/own-loop")
    assert trainer.tokenizer.eos_token == "<|im_end|>"
    torch.testing.assert_close(logits(plain_model("runs/own-loop")), logits(trainer.model.eval()), rtol=0, atol=1e-5)


def test_the_documented_runs_on_a_loaded_model_and_a_generator(workspace):
    def rows():
        for number in itertools.count():
            yield {"prompt": f"{number} + 1?", "completion": str(number + 1)}

    model = AutoModelForCausalLM.from_pretrained("base")
    tokenizer = AutoTokenizer.from_pretrained("base")
    settings = ON_CPU | {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2, "sample_max_new_tokens": 2}
    truetune.train(model=model, tokenizer=tokenizer, data=rows(), streaming=True, output_dir="runs/loaded", **settings)
    torch.testing.assert_close(logits(plain_model("runs/loaded")), logits(model.eval()), rtol=0, atol=1e-5)
    assert (logits(model) - logits(plain_model("base"))).abs().max() > 1e-3


def test_the_documented_use_of_a_result(workspace):
    folder = "runs/stream-finished"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    model = AutoPeftModelForCausalLM.from_pretrained(folder)
    stops = GenerationConfig.from_pretrained(folder)
    written = model.generate(**prompt, generation_config=stops, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    answer = tokenizer.decode([token for token in written.tolist() if token not in stops.eos_token_id])
    assert "".join(truetune.Chat(folder, device="cpu").stream(QUESTION, max_new_tokens=6)) == answer
