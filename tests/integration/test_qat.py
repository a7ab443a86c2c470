"""Training under a scheme's rounding: the export is the model that trained."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import truetune
from tests.helpers.tiny import pair_rows, save_model, sft_rows, write_jsonl
from tests.helpers.workers import train_on
from tests.integration.test_quantized_exports import as_served
from tests.unit.exporting.test_gain import SYSTEM, exported, held_out_loss, loaded, train
from truetune.model.schemes.arithmetic import KINDS
from truetune.model.schemes.layers import TrainedLinear, Update, rounded_weight
from truetune.notices import recorded_notices
from truetune.runs.folder import RunFolder

RUNS = [("w4a16", 4), ("w4a16", None), ("w8a8", None), ("fp8", 4), ("nvfp4", 4)]


def eval_loss(run):
    return [line for line in RunFolder(run).metrics() if "eval_loss" in line][-1]["eval_loss"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    base = save_model(tmp_path_factory.mktemp("base"), hidden_size=64, attention_bias=True)
    found = {}
    for scheme, rank in RUNS:
        with recorded_notices() as notices:
            given = {"qat": scheme, "lora_r": rank, "fast_paths": True, "learning_rate": 5e-3, "save_steps": 3}
            found[scheme, rank] = train(tmp_path_factory.mktemp(scheme), base, max_steps=6, **given)
        assert not [notice for notice in notices if "differ" in notice.text or "padded" in notice.text]
    return base, found


@pytest.mark.parametrize(("scheme", "rank"), RUNS)
def test_the_export_is_the_model_that_trained(runs, scheme, rank, tmp_path, monkeypatch, capsys):
    base, run = runs[0], runs[1][scheme, rank]
    result = truetune.export(run, tmp_path / "out")
    assert result.dtype == scheme and result.gain_kept == pytest.approx(1, abs=1e-4) and result.drift.kl < 1e-6
    # One activation that rounds the other way moves a tiny model's loss.
    assert held_out_loss(as_served(result.path)) == pytest.approx(
        eval_loss(run), abs=1e-5 if scheme == "w4a16" else 5e-4
    )
    assert eval_loss(run) < held_out_loss(loaded(base)) - 0.3
    card = (result.path / "README.md").read_text()
    assert "**Better than the starting model" in card and "- keeps: 100% of the run's gain" in card
    monkeypatch.chdir(result.path)
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_every_command_rounds_as_the_run_did(runs, tmp_path, monkeypatch, capsys):
    run = runs[1]["w4a16", 4]
    assert truetune.evaluate(run)["eval_loss"] == pytest.approx(eval_loss(run), abs=1e-5)
    assert abs(truetune.evaluate(run, qat="off")["eval_loss"] - eval_loss(run)) > 1e-3
    plain = truetune.export(run / "checkpoints/step-6", tmp_path / "plain", quantize="none")
    assert held_out_loss(loaded(plain.path)) == pytest.approx(eval_loss(run), abs=1e-5)
    assert json.loads((plain.path / "model_spec.json").read_text())["qat"] is None
    monkeypatch.chdir(run)
    capsys.readouterr()
    exec(re.search("```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1], {})
    expected = truetune.Chat(plain.path).answer([{"role": "user", "content": "Hello"}], max_new_tokens=64)
    assert capsys.readouterr().out == f"{expected}\n"
    assert "rounded_twice" in exported(run, tmp_path / "twice", quantize="fp8")[1]


def test_the_next_run_inherits_it_and_its_reference_is_rounded_too(runs, tmp_path):
    with recorded_notices() as notices:
        run = train(tmp_path, runs[1]["w4a16", None], data=pair_rows(8), eval_data=None, lora_r=2, max_steps=1)
    assert RunFolder(run).config().model.qat == "w4a16" and any("qat w4a16" in notice.text for notice in notices)
    assert RunFolder(run).metrics()[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


def test_the_update_does_not_depend_on_micro_batches(runs, tmp_path):
    given = {"qat": "w4a16", "lora_r": 4, "learning_rate": 5e-3, "max_steps": 6, "micro_batch_tokens": 64}
    ours, theirs = (
        load_file(run / "adapter_model.safetensors") for run in (train(tmp_path, runs[0], **given), runs[1]["w4a16", 4])
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_gradients_pass_straight_through(has_adapter):
    torch.manual_seed(0)
    scheme = KINDS["fp8"]()
    layer = torch.nn.Linear(32, 8)
    TrainedLinear.adopt(layer, scheme)
    x, a, b = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 32), (3, 32), (8, 3)])
    update = Update(a, b, 0.1) if has_adapter else None
    weight = layer.weight + 0.1 * b @ a if has_adapter else layer.weight
    weight = weight + (rounded_weight(scheme, layer.weight, update) - weight).detach()
    expected = (x + (scheme.rounded_inputs(x) - x).detach()) @ weight.T + layer.bias
    found = layer(x, update)
    torch.testing.assert_close(found, expected)
    leaves = [x, layer.weight, layer.bias, *([a, b] if has_adapter else [])]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (found, expected)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(list(KINDS.values())), st.integers(-24, 6), st.integers(0, 99))
def test_rounding_twice_changes_nothing_and_4_bits_are_exact_in_bf16(kind, exponent, seed):
    scheme = kind(kind.groups[-1])
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed)) ** 3 * 2.0**exponent
    weight[0] = 0
    weight[1] = weight[1].abs()
    rounded = scheme.rounded(weight)
    assert torch.equal(scheme.rounded(rounded), rounded)
    assert (rounded - weight).abs().max() <= weight.abs().max() / 5 + 2.0**-21
    assert "4" not in kind.name or torch.equal(rounded.bfloat16().float(), rounded)


@pytest.mark.parametrize("other", ["load_in_4bit", "use_dora", "lora_dropout"])
def test_what_cannot_be_exported_as_it_trains_is_refused(tiny_llama, other):
    with pytest.raises(truetune.InputError, match=other):
        truetune.plan(
            model=tiny_llama, data=sft_rows(2), lora_r=2, qat="fp8", **{other: 0.1 if "out" in other else True}
        )


def test_a_mixture_is_refused(tmp_path):
    with pytest.raises(truetune.InputError, match="stacked experts"):
        truetune.plan(model=save_model(tmp_path, "mixtral"), data=sft_rows(2), qat="w4a16")


@pytest.mark.on_request
@pytest.mark.parametrize("rank", [4, None])
def test_two_sharded_ranks_in_bf16_train_the_model_that_is_exported(runs, tmp_path, rank):
    given = {"model": runs[0], "qat": "w4a16", "lora_r": rank, "fsdp": True, "precision": "bf16", "device": "cpu"}
    given |= {"data": write_jsonl(tmp_path / "rows.jsonl", sft_rows(32)), "system_prompt": SYSTEM, "lr": 5e-3}
    given |= {"eval_data": write_jsonl(tmp_path / "held.jsonl", sft_rows(8, seed=1)), "gradient_checkpointing": True}
    run = train_on(2, **given, max_steps=4, batch_size=8, output_dir=str(tmp_path / "run")).output_dir
    result = truetune.export(run, tmp_path / "out")
    assert result.gain_kept == pytest.approx(1, abs=1e-2) and eval_loss(run) < held_out_loss(loaded(runs[0])) - 0.1
    assert held_out_loss(as_served(result.path)) == pytest.approx(eval_loss(run), abs=5e-3)  # the run's is in bf16
