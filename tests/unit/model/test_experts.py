"""Stacked experts: LoRA on routed tokens and few-bit weights, beside peft and bitsandbytes."""

import json
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import truetune
from tests.helpers import oracle
from tests.helpers.architectures import save_family
from tests.helpers.layout_runs import EXPERTS, FSDP
from tests.helpers.tiny import make_tokenizer, pair_rows, sft_rows, step_lines
from tests.helpers.workers import train_on
from truetune.model.experts import formats, routed
from truetune.model.experts.formats import PackedFormat
from truetune.runs.checkpoint_model import as_model

ROWS = sft_rows(4)
PLAIN = {"precision": "fp32", "optim": "sgd", "max_grad_norm": 0, "router_aux_loss_coef": 0}


def assert_next_step_is_pefts(trainer, base, folder, data=ROWS):
    """After one step, so that the adapter is not zero. `base` has the values that the trainer's weights stand for."""
    trainer.forward_backward(data)
    trainer.optim_step(1.0)
    peer = PeftModel.from_pretrained(base, trainer.save(folder), is_trainable=True)
    loss = oracle.sft_loss(peer, oracle.sequences(str(folder), data))
    loss.backward()
    assert trainer.forward_backward(data)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    theirs = {name: weight.grad for name, weight in peer.named_parameters() if weight.requires_grad}
    assert any("experts" in name and gradient.any() for name, gradient in theirs.items())
    torch.testing.assert_close(
        {name: trainer.model.get_parameter(name).grad for name in theirs}, theirs, rtol=2e-3, atol=1e-6
    )


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "glm4_moe_lite"])
def test_lora_on_routed_tokens_is_pefts(family, tmp_path):
    folder, base = save_family(tmp_path / "base", family)
    trainer = truetune.Trainer(model=folder, lora_r=2, **PLAIN)
    assert "LoRA on routed tokens" in trainer.engine.scorer.plan.fast_paths
    assert_next_step_is_pefts(trainer, base, tmp_path / "adapter")


def test_the_grouped_kernel_gives_the_loops_result(tmp_path, monkeypatch):
    monkeypatch.setattr(routed, "has_grouped_kernel", lambda _: True)  # torch has a slow one for CPUs
    folder, base = save_family(tmp_path / "base", "qwen3_moe")
    trainer = truetune.Trainer(model=folder, lora_r=3, **PLAIN)
    assert "LoRA on routed tokens" in trainer.engine.scorer.plan.fast_paths
    assert_next_step_is_pefts(trainer, base, tmp_path / "adapter")


def test_qlora_keeps_the_experts_in_bitsandbytes_codes(tmp_path):
    folder, base = save_family(tmp_path / "base", "qwen3_moe", hidden_size=64)
    trainer = truetune.Trainer(model=folder, lora_r=2, load_in_4bit=True, bnb_4bit_use_double_quant=False, **PLAIN)
    for name, weight in base.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data.reshape(-1, 64), quant_type="nf4")).view(
                weight.shape
            )
    stacks = [weight for name, weight in trainer.model.named_parameters() if name.endswith("_proj")]
    assert {weight.dtype for weight in stacks} == {torch.uint8}
    assert trainer.engine.parameter_counts[1] - trainer.engine.parameter_counts[0] == base.num_parameters()
    assert_next_step_is_pefts(trainer, base, tmp_path / "adapter")


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    folder, base = save_family(tmp_path / "base", "gpt_oss", hidden_size=64, intermediate_size=32)
    tensors, random = load_file(Path(folder, "model.safetensors")), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
        blocks[0] &= 0xBB  # blocks that do not reach the largest code
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=random, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        base.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    Path(folder, "config.json").write_text(json.dumps(config))
    trainer = truetune.Trainer(model=folder, lora_r=2, **PLAIN)
    assert {weight.dtype for name, weight in trainer.model.named_parameters() if name.endswith("_proj")} == {
        torch.uint8
    }
    assert_next_step_is_pefts(trainer, base, tmp_path / "adapter")


def test_eight_bits_are_within_half_a_level():
    matrix, packed = (
        torch.randn(16, 64, generator=torch.Generator().manual_seed(0)),
        PackedFormat("int8", (16, 64), torch.float32),
    )
    assert (
        (packed.expand(packed.pack(matrix)[None])[0] - matrix).abs() <= matrix.abs().amax(1, keepdim=True) / 253
    ).all()


def test_a_stack_is_expanded_in_calls_that_bitsandbytes_can_count(monkeypatch):
    packed, sizes, dequantize = PackedFormat("nf4", (16, 64), torch.float32), [], bnb.dequantize_4bit
    rows = torch.stack([packed.pack(matrix) for matrix in torch.randn(5, 16, 64)])
    expected = packed.expand(rows)
    monkeypatch.setattr(formats, "_MOST_AT_ONCE", 3 * 1024 - 1)
    monkeypatch.setattr(
        bnb, "dequantize_4bit", lambda codes, state: sizes.append(2 * len(codes)) or dequantize(codes, state)
    )
    assert torch.equal(packed.expand(rows), expected) and sizes == [2048, 2048, 1024]


def test_rslora_gives_every_stack_one_scale(tmp_path):
    trainer = truetune.Trainer(model=save_family(tmp_path / "base", "qwen3_moe")[0], lora_r=4, use_rslora=True, **PLAIN)
    for model in (
        trainer.model,
        PeftModel.from_pretrained(oracle.load(tmp_path / "base"), trainer.save(tmp_path / "to")),
    ):
        assert {round(layer.scaling["default"], 6) for layer in model.modules() if hasattr(layer, "lora_A")} == {4.0}


def test_a_released_checkpoint_keeps_the_outputs_of_its_larger_rslora_scale(tmp_path):
    base, run = save_family(tmp_path / "base", "qwen3_moe")[0], tmp_path / "run"
    truetune.train(model=base, data=sft_rows(2), lora_r=4, use_rslora=True, output_dir=run, **oracle.ONE_SGD_STEP)
    (checkpoint := run / "checkpoints/step-1").joinpath("checksums.json").unlink()
    progress = json.loads((checkpoint / "progress.json").read_text())
    (checkpoint / "progress.json").write_text(json.dumps(progress | {"format_version": 1}))
    released = PeftConfig.from_pretrained(run)
    released.alpha_pattern = dict.fromkeys(released.alpha_pattern, 2 * released.lora_alpha)
    ids, models = torch.arange(5, 25)[None], [(run, released), (as_model(str(checkpoint)), None), (run, None)]
    then, now, unscaled = (
        PeftModel.from_pretrained(oracle.load(base), folder, config=config)(ids).logits for folder, config in models
    )
    assert (now - then).abs().max() < 0.05 * (unscaled - then).abs().max()


def test_quantised_experts_under_fsdp_equal_one_process(tmp_path):
    settings = {"model": save_family(tmp_path / "base", "qwen3_moe", hidden_size=64)[0], "data": pair_rows(4)} | PLAIN
    settings |= {"lora_r": 2, "load_in_4bit": True, "max_steps": 2, "learning_rate": 1.0, "device": "cpu"}
    alone, sharded = (
        truetune.train(**settings, output_dir=tmp_path / "one"),
        train_on(2, **settings, fsdp=True, output_dir=str(tmp_path / "two")),
    )
    for ours, theirs in zip(sharded.metrics, alone.metrics, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize(
    "layout", [{"micro_batch_tokens": 40, "gradient_checkpointing": True}, {"packing": False}, FSDP, EXPERTS], ids=str
)
def test_the_bias_moves_against_each_experts_load(layout, tmp_path):
    folder, model = save_family(tmp_path / "base", "deepseek_v3")
    routers = {name: router for name, router in model.named_modules() if hasattr(router, "e_score_correction_bias")}
    picks = {name: [] for name in routers}
    for name in routers:
        experts = model.get_submodule(name.rpartition(".")[0]).experts
        experts.register_forward_pre_hook(lambda _, inputs, name=name: picks[name].append(inputs[1].flatten()))
    loss = oracle.sft_loss(model, oracle.sequences(folder, ROWS))
    loss.backward()
    settings = {"model": folder, "data": ROWS, "router_bias_update_rate": 0.01, "device": "cpu"} | oracle.ONE_SGD_STEP
    settings |= layout | {"output_dir": str(tmp_path / "run")}
    run = train_on(2, **settings) if "fsdp" in layout else truetune.train(**settings)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    assert step_lines(run.output_dir)[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    for name, router in routers.items():
        load = torch.cat(picks[name]).bincount(minlength=router.e_score_correction_bias.numel()).float()
        moved = oracle.load(run.output_dir).get_submodule(name).e_score_correction_bias - router.e_score_correction_bias
        torch.testing.assert_close(moved, 0.01 * (load.mean() - load).sign())


QWEN3_30B = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("family", "sizes", "parameters"),
    [("qwen3_moe", QWEN3_30B, 30.5e9), ("glm4_moe_lite", {}, 29.9e9)],  # its defaults are GLM-4.7-Flash's sizes
)
def test_a_30b_mixture_is_planned_within_23_gib(tmp_path, family, sizes, parameters):
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    settings = {"model": tmp_path, "data": ROWS, "lora_r": 2, "load_in_4bit": True, "gpu": "23gb"}
    plan = truetune.plan(**settings)
    assert plan.fits and plan.parameters == pytest.approx(parameters, rel=0.01) and plan.peak > 16 * 2**30
    assert not truetune.plan(**settings, quantize_experts=False).fits
