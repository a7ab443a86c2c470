"""Exports in compressed-tensors, as transformers loads them with that library."""

import json
import math
import os
import re
import subprocess
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers import vision
from tests.helpers.local_servers import program
from tests.helpers.tiny import make_model, pair_rows, save_model, sft_rows, step_lines, write_jsonl
from tests.unit.exporting.test_gain import QUICK, SYSTEM, exported, held_out_loss, loaded, share_kept, train
from truetune.cli.main import main
from truetune.core.schemes import SCHEMES
from truetune.exporting.compressed import gptq, walk
from truetune.exporting.compressed import writer as compressed_writer

pytest.importorskip("compressed_tensors")
FORMATS = {
    "w4a16": "pack-quantized",
    "w8a8": "int-quantized",
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def as_served(folder, dtype=torch.float32):
    """The library's own modules, which round activations too. It expands nvfp4 to bf16 whatever is asked."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model).eval()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    base = save_model(folder / "base", hidden_size=64, intermediate_size=128)
    run = train(folder, base, data=sft_rows(128), lora_r=4, learning_rate=1e-2, max_steps=16)
    return base, run


@pytest.fixture(scope="module")
def exports(tuned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {scheme: truetune.export(tuned[1], folder / scheme, quantize=scheme) for scheme in SCHEMES}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_figure_is_the_one_that_transformers_gives(tuned, exports, scheme):
    base, run = tuned
    result = exports[scheme]
    config = json.loads((result.path / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format"]) == ("compressed-tensors", FORMATS[scheme])
    assert config["ignore"] == ["lm_head"]
    kept = share_kept(loaded(base), PeftModel.from_pretrained(loaded(base), run), as_served(result.path))
    assert result.gain_kept == pytest.approx(kept, abs=1e-3) and kept > 0.8
    assert result.dtype == scheme and "training rows" in dict(result.lines())["rounding"]
    block = [tensor for key, tensor in load_file(result.path / "model.safetensors").items() if "0.mlp.up_proj" in key]
    assert sum(tensor.nbytes for tensor in block) < 64 * 128 * (0.6 if "4" in scheme else 1.1)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_our_commands_compute_as_the_library_does(exports, scheme):
    folder = exports[scheme].path
    model = as_served(folder)
    scores = truetune.evaluate(folder, data=sft_rows(8, seed=1), precision="fp32", device="cpu")
    assert scores["eval_loss"] == pytest.approx(held_out_loss(model), abs=2e-3 if scheme == "nvfp4" else 2e-4)
    chat = truetune.Chat(folder, device="cpu")
    question = [{"role": "user", "content": "red cat"}]
    ids = torch.tensor([chat.encode(question)])
    theirs = model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    assert chat.answer(question, max_new_tokens=3) == chat.tokenizer.decode(theirs, skip_special_tokens=True)


@pytest.mark.parametrize("way", ["named", "copy", "evaluated"])
def test_a_reference_rounds_activations_only_if_the_model_does(exports, tmp_path, way):
    folder = exports["w8a8"].path
    given = {"data": write_jsonl(tmp_path / "pairs.jsonl", pair_rows(16)), "eval_data": None}
    if way == "evaluated":
        losses = [truetune.evaluate(model=folder, ref_model=folder, **given, **QUICK)["eval_loss"]]
    else:
        given |= {"ref_model": folder} if way == "named" else {"streaming": True}
        losses = [line["loss"] for line in step_lines(train(tmp_path, folder, **given, lr=1e-12, max_steps=2))]
    assert losses == pytest.approx([math.log(2)] * len(losses), abs=1e-5)


def test_layers_that_a_server_joins_share_their_global_scales(exports):
    tensors = load_file(exports["nvfp4"].path / "model.safetensors")
    for joined in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        for scale in ("weight_global_scale", "input_global_scale"):
            assert len({float(tensors[f"model.layers.1.{layer}.{scale}"]) for layer in joined}) == 1


def test_calibration_beats_plain_rounding_and_is_repeatable(tuned, exports, tmp_path):
    plain = truetune.export(tuned[1], tmp_path / "plain", quantize="w4a16", calibration_tokens=0)
    assert exports["w4a16"].drift.kl < 0.7 * plain.drift.kl and "not calibrated" in dict(plain.lines())["rounding"]
    assert main(["export", str(tuned[1]), "--to", str(tmp_path / "again"), "--quantize", "W4A16"]) == 0
    files = [folder / "model.safetensors" for folder in (tmp_path / "again", exports["w4a16"].path)]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert {path.name for path in tmp_path.iterdir()} == {"plain", "again"}


def test_gptq_is_the_plain_algorithm():
    """Here each weight is rounded in turn, and those that remain are solved for anew."""
    from truetune.model.schemes.arithmetic import Int8

    torch.manual_seed(0)
    x = torch.randn(8000, 160) @ torch.randn(160, 160)
    weight = torch.randn(6, 160)
    inputs = gptq.InputStatistics(160, torch.device("cpu"))
    inputs.add(x)
    codes, scales = gptq.quantize(Int8(), weight, inputs)
    products = (x.T @ x).double()
    products += 0.01 * products.diagonal().mean() * torch.eye(160)
    order = products.diagonal().argsort(descending=True)
    for count, column in enumerate(order):
        done, rest = order[:count], order[count:]
        error = (weight - codes * scales)[:, done].double()
        best = weight[:, rest] + torch.linalg.solve(products[rest][:, rest], products[rest][:, done] @ error.T).T
        assert ((best[:, 0] / scales[:, 0]).clamp(-128, 127) - codes[:, column]).abs().max() < 0.501


def test_one_block_is_in_memory_at_a_time(tmp_path, monkeypatch):
    base = save_model(tmp_path / "base", num_hidden_layers=4)
    held = []

    def watched(scheme, block, *others):
        assert not any(earlier() is not None for earlier in held)
        held.extend(map(weakref.ref, block.parameters()))
        return quantize_block(scheme, block, *others)

    quantize_block = compressed_writer.quantize_block
    monkeypatch.setattr(compressed_writer, "quantize_block", watched)
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(8))
    result = truetune.export(base, tmp_path / "out", quantize="w4a16", calibration_data=rows)
    assert len(held) == 4 * 9 and "8 rows of rows.jsonl" in dict(result.lines())["rounding"]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_walk_gives_each_block_what_the_model_does(family, monkeypatch):
    monkeypatch.setattr(walk, "_TOKENS_A_BATCH", 20)
    model = make_model(family, num_hidden_layers=3, head_dim=8, sliding_window=4).eval()
    sequences = [np.arange(length) + length for length in (9, 7, 5)]
    expected = [model(torch.tensor(ids[None]), output_hidden_states=True).hidden_states[2][0] for ids in sequences]
    threads = threading.active_count()
    steps = walk.walk(model, [f"model.layers.{at}" for at in range(3)], sequences, torch.device("cpu"))
    name, _, calls = next(step for at, step in enumerate(steps) if at == 2)
    assert name == "model.layers.2" and len(calls) == 2
    torch.testing.assert_close(torch.cat([call.real_rows(call.args[0]) for call in calls]), torch.cat(expected))
    steps.close()
    assert threading.active_count() <= threads


@pytest.mark.parametrize(("family", "scheme"), [("qwen3_moe", "w4a16"), ("mixtral", "fp8")])
def test_a_mixtures_experts(tmp_path, family, scheme):
    sizes = {"num_experts": 4, "moe_intermediate_size": 32, "head_dim": 8} if family == "qwen3_moe" else {}
    base = save_model(tmp_path / "base", family, num_experts_per_tok=2, **sizes)
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(64))
    result, said = exported(base, tmp_path / "out", quantize=scheme, calibration_data=rows)
    is_packed = any(".experts.3." in key and "scale" in key for key in load_file(result.path / "model.safetensors"))
    assert is_packed and "layers_unquantized" not in said
    with pytest.raises(truetune.InputError, match="cannot load a mixture's experts in w8a8"):
        truetune.export(base, tmp_path / "other", quantize="w8a8")
    served, original = as_served(result.path), loaded(base)
    stacks = [model.model.layers[1].mlp.experts.down_proj for model in (served, original)]
    assert (stacks[0] - stacks[1]).norm() / stacks[1].norm() < 0.25
    assert held_out_loss(served) == pytest.approx(held_out_loss(original), abs=0.1)


def test_a_lost_system_prompt_lowers_the_figure(tuned, tmp_path, monkeypatch):
    base, run = tuned
    monkeypatch.setattr("truetune.model.spec.put_defaults", lambda *_: None)
    result, said = exported(run, tmp_path / "out")
    gain = held_out_loss(loaded(base)) - held_out_loss(loaded(result.path))
    with monkeypatch.context() as patch:
        patch.setattr("tests.unit.exporting.test_gain.SYSTEM", None)
        without = held_out_loss(loaded(result.path))
    kept = (held_out_loss(loaded(base)) - without) / gain
    assert result.gain_kept == pytest.approx(kept, abs=1e-5) and abs(kept - 1) > 1e-3
    assert SYSTEM in said["export_prompted_otherwise"]


def test_a_run_that_kept_no_rows_is_scored_and_calibrated_on_its_data(tiny_llama, tmp_path):
    run = train(tmp_path, tiny_llama, lora_r=2, learning_rate=1e-2, max_steps=4)
    first = truetune.export(run, tmp_path / "first", quantize="w4a16")
    for name in ("probe.jsonl", "calibration.jsonl"):
        (run / name).unlink()
    assert truetune.export(run, tmp_path / "second", quantize="w4a16").gain_kept == first.gain_kept
    write_jsonl(tmp_path / "rows.jsonl", sft_rows(32, seed=5))
    result, said = exported(run, tmp_path / "third", quantize="w4a16")
    assert "not_calibrated" in said and "fixed exchanges" in dict(result.lines())["keeps"]


def test_where_much_is_lost_it_says_what_to_do(tiny_llama, tmp_path):
    run = train(tmp_path, tiny_llama, lora_r=2, learning_rate=1e-5, max_steps=2)
    with truetune.notices.recorded_notices() as notices:
        result = truetune.export(run, tmp_path / "out", quantize="w4a16")
    remedies = [notice.remedy for notice in notices if notice.code in ("gain_lost", "gain_within_noise")]
    assert abs(result.gain_kept - 1) > 0.1 and "`quantize=fp8`" in remedies[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "one of w4a16, w8a8, fp8, nvfp4 or none"),
        ({"quantize": "fp8", "format": "gguf"}, "quantize has no effect"),
        ({"calibration_tokens": 100}, "not quantised"),
        ({"quantize": "fp8", "calibration_tokens": -1}, "0 or more"),
        ({"quantize": "fp8", "calibration_data": "/no/such.jsonl"}, "such.jsonl"),
    ],
)
def test_a_wrong_request_writes_nothing(tuned, tmp_path, options, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.export(tuned[1], tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_model_that_the_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(truetune.InputError, match="gpt2 model cannot be held in fp8"):
        truetune.export(save_model(tmp_path / "base", "gpt2"), tmp_path / "out", quantize="fp8")


@pytest.mark.on_request
@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_5", "w4a16"), ("gemma3", "nvfp4"), ("qwen3_5_moe_text", "w4a16"), ("gemma4_text", "fp8")],
)
def test_other_families_load_as_they_were_scored(tmp_path, family, scheme):
    base = tmp_path / "model"
    if family in vision.FAMILIES:
        vision.save_vision_model(base, family)
    else:
        from tests.helpers.gguf_models import saved_family

        saved_family(tmp_path, family)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": row["completion"]} for row in sft_rows(64)])
    result = truetune.export(base, tmp_path / "out", quantize=scheme, calibration_data=rows)
    ours = truetune.Chat(result.path, device="cpu").model
    theirs, report = type(ours).from_pretrained(result.path, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and 0 < result.drift.kl < 0.5
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    loaded_weights = theirs.state_dict()
    assert not [name for name, value in ours.state_dict().items() if not torch.equal(value, loaded_weights[name])]
    ids = torch.arange(20, 32)[None]
    torch.testing.assert_close(ours(ids).logits, torch.nn.Module.float(theirs)(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.on_request
def test_an_export_is_compared_and_trained_on(tuned, exports, tmp_path):
    folder = exports["w8a8"].path
    rows = write_jsonl(tmp_path / "rows.jsonl", sft_rows(8, seed=1))
    verdict = truetune.compare(tuned[1], folder, data=rows, precision="fp32", device="cpu")
    assert verdict["metrics"]["loss"]["candidate"] == pytest.approx(held_out_loss(as_served(folder)), abs=2e-4)
    further = truetune.export(train(tmp_path, folder, lora_r=2, max_steps=2), tmp_path / "further")
    assert further.gain_kept == pytest.approx(1, abs=1e-2)
    assert "quantization_config" not in (further.path / "config.json").read_text()


@pytest.mark.on_request
def test_a_reward_model_is_quantised(tiny_llama, tmp_path):
    run = train(tmp_path, tiny_llama, data=pair_rows(16), eval_data=None, objective="reward", lr=1e-2, max_steps=8)
    result = truetune.export(run, tmp_path / "out", quantize="fp8")
    assert result.gain_kept == pytest.approx(1, abs=0.1) and "margin" in dict(result.lines())


def test_the_cards_command_for_llama_cpp_works_as_pasted(tuned, tmp_path):
    pytest.importorskip("gguf")
    programs = Path(program("llama-cli")).parent
    folder = truetune.export(tuned[1], tmp_path / "out", "gguf").path
    command = re.search("```sh\n(.*)", (folder / "README.md").read_text())[1]
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, input="", text=True, errors="replace", capture_output=True
    )
    answer = truetune.Chat(tuned[1]).answer([{"role": "user", "content": "Hello"}], max_new_tokens=4)
    assert done.returncode == 0 and answer.strip() and answer.strip() in done.stdout
