"""The start-up check, with faults planted in the model and in the fast paths."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch

import truetune
from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_model
from tests.helpers.workers import on_workers
from truetune.config import RunConfig
from truetune.core.batch import build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.errors import InputError
from truetune.kernels import compiled, matching, reference, startup_check, tf32, tolerance
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.fast_path import FastPath, falls_back_to
from truetune.model import checkpointing
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.attention import plain_attention
from truetune.model.layers.heads import linear_head
from truetune.model.loading import load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.runs.models.reading import read_spec

CPU = torch.device("cpu")
either_precision = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def checked(model, precision, **config):
    scorer = Scorer(model, CPU, DTYPES[precision])
    with said_notices() as notices:
        scorer.adopt(startup_check.build_plan(scorer, KernelConfig(**config)))
    return scorer, " ".join(notices)


def mixing(shift, weight):
    """A model in which each token takes a little from another in its row."""
    model = make_model()
    padding = (0, 0, shift, -shift)
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + weight * torch.nn.functional.pad(x, padding))
    return model


def setting(name, value):
    return FastPath.kernel("faulty", **{name: value})


def hooking(ending, hook):
    def apply(scorer):
        hooks = [part.register_forward_hook(hook) for name, part in scorer.named_modules() if name.endswith(ending)]
        return lambda: [handle.remove() for handle in hooks]

    return FastPath("faulty", apply)


def steeper(values, by=1.0):
    """The same values, with a larger gradient."""
    return values + by * (values - values.detach())


def ignoring_weights(hidden, weight, bias, call):
    """Each token's gradient is weighted by the mean of the weights."""
    log_probs = linear_head(hidden, weight, bias, call)
    if log_probs.requires_grad:
        log_probs.register_hook(lambda upstream: upstream.mean().expand_as(upstream))
    return log_probs


def wrong_in_the_shortcut(hidden, weight, bias, call):
    return linear_head(hidden, steeper(weight, call.equal_weights / 2), bias, call)


def blind_past_a_block(query, key, value, call):
    return plain_attention(query, key, value, replace(call, window=256))


def faulty_paths(monkeypatch, path):
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: [path, FastPath("sound")])


FAULTS = {
    "a wrong scale": setting("attention", lambda q, k, v, call: plain_attention(q, k, v, replace(call, scale=1.0))),
    "a wrong key gradient": setting("attention", lambda q, k, v, call: plain_attention(q, steeper(k), v, call)),
    "a wrong head gradient": setting("head_kernel", lambda h, w, b, call: linear_head(steeper(h), w, b, call)),
    "per-token weights ignored": setting("head_kernel", ignoring_weights),
    "a wrong shortcut for equal weights": setting("head_kernel", wrong_in_the_shortcut),
    "blind past a block": setting("attention", blind_past_a_block),
    "NaN": setting("attention", lambda *call: plain_attention(*call) * torch.nan),
    "a crash": setting("attention", None),
    "a wrong gradient of LoRA's A": hooking("q_proj.lora_A.default", lambda _, __, out: steeper(out)),
}


@either_precision
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_fast_path_is_turned_off_alone(fault, precision, tiny_llama, monkeypatch):
    faulty_paths(monkeypatch, FAULTS[fault])
    settings = RunConfig.of(model=tiny_llama, precision=precision, lora_r=2 if "LoRA" in fault else None)
    scorer, notices = checked(load_model(read_spec(settings), settings, CPU, 384), precision)
    assert scorer.plan.fast_paths == ("sound",) and scorer.packing.packed and "for faulty is off" in notices
    assert scorer.plan.attention is plain_attention and scorer.plan.head_kernel is linear_head
    assert not any(p.grad is not None or ("lora_B" in name and p.any()) for name, p in scorer.named_parameters())


@either_precision
def test_a_faint_leak_between_examples_turns_packing_off(precision):
    scorer, notices = checked(mixing(1, 0.02), precision)
    assert not scorer.packing.packed and "one example changes" in notices


@either_precision
def test_a_model_that_sees_ahead_is_refused(precision):
    with pytest.raises(InputError, match="not causal"):
        checked(mixing(-2, 0.02), precision)


def test_a_model_that_feels_padding_is_refused():
    model = make_model()
    model.model.norm.register_forward_hook(lambda _, __, x: x * x.shape[1] / 8)
    with pytest.raises(InputError, match="padding"):
        checked(model, "fp32")


def test_broken_weights_are_refused():
    model = make_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        checked(model, "fp32")


def test_logits_that_the_model_reshapes_in_an_unknown_way_are_read_from_it():
    model = make_model()
    model.register_forward_hook(lambda _, __, output: replace(output, logits=output.logits.relu()))
    scorer, notices = checked(model, "fp32")
    assert scorer.plan.transform is None and scorer.packing.packed and "head is unusual" in notices


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2", "mixtral", "gpt_oss"])
def test_bf16_raises_no_false_alarm(family, tmp_path):
    scorer, notices = checked(save_family(tmp_path, family)[1], "bf16")
    assert scorer.packing.packed and scorer.plan.transform is not None and "is off" not in notices


def test_a_model_that_magnifies_rounding_gets_a_wider_limit(monkeypatch):
    monkeypatch.setitem(tolerance.FLOORS, torch.float32, tolerance.Bounds(1e-9, 1e-9))
    scorer, notices = checked(make_model(), "fp32")
    assert scorer.packing.packed and "is off" not in notices


@pytest.mark.parametrize(
    ("family", "precision", "excess"), [("llama", "bf16", 0.15), ("mixtral", "bf16", 0.5), ("mixtral", "fp32", 0.03)]
)
@pytest.mark.parametrize("place", ["mlp", "model.norm"])
def test_a_gradient_that_is_slightly_too_large_is_caught(family, precision, excess, place, monkeypatch):
    faulty_paths(monkeypatch, hooking(place, lambda _, __, out: steeper(out, excess)))
    scorer, notices = checked(make_model(family), precision)
    assert scorer.plan.fast_paths == ("sound",) and scorer.packing.packed and "its gradients for" in notices


def test_a_fault_in_attention_dropout_is_caught(monkeypatch):
    faulty_paths(
        monkeypatch, setting("attention", lambda *qkv: plain_attention(*qkv[:3], replace(qkv[3], dropout=None)))
    )
    assert "with dropout" in checked(make_model("gpt2"), "fp32")[1]


def test_the_fp32_reference_of_16_bit_weights_is_exact_and_keeps_no_copy(monkeypatch):
    monkeypatch.setattr(reference, "_MOST_UPCAST", 1000)
    model, ids, saved = make_model().to(torch.bfloat16), torch.arange(9)[None], []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x)
    with reference.in_fp32(Scorer(model, CPU, torch.bfloat16)), hooks:
        logits = model(ids).logits
    assert {tensor.dtype for tensor in saved if tensor.shape == (32, 384)} == {torch.bfloat16}
    torch.testing.assert_close(logits, model.float()(ids).logits)


def _start_with_a_steep_head(settings):
    with pytest.MonkeyPatch.context() as patch, said_notices() as notices:
        faulty_paths(patch, setting("head_kernel", lambda h, w, b, call: linear_head(steeper(h, 0.15), w, b, call)))
        truetune.Trainer(**settings)
    return " ".join(notices)


def test_gradients_are_checked_in_a_sharded_run(tiny_llama):
    settings = {"model": tiny_llama, "max_length": 64, "micro_batch_tokens": 64}
    notices, _ = on_workers(2, _start_with_a_steep_head, settings | {"fsdp": True, "precision": "bf16"})
    assert "for faulty is off" in notices and "its gradients for" in notices and "for sound" not in notices


def test_a_sound_model_costs_five_short_passes():
    model, passes = make_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: passes.append(inputs["input_ids"].numel()), with_kwargs=True)
    checked(model, "fp32")
    assert len(passes) <= 5 and sum(passes) < 128


LONG = PassShapes(longest=2300, pass_tokens=2300)
CHECKPOINTING = CheckpointConfig(gradient_checkpointing=True)


def long_model():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return make_model(max_position_embeddings=4096, **sizes)


def rounded_positions(scorer):
    """As TF32 has them: exact up to 2,048."""

    def round_them(_, arguments, keywords):
        if "position_ids" in keywords:
            return arguments, keywords | {"position_ids": keywords["position_ids"].half().long()}
        return (arguments[0], arguments[1].half().long()), keywords

    return scorer.base.model.rotary_emb.register_forward_pre_hook(round_them, with_kwargs=True).remove


def zero_past_a_size(_, __, output):
    return output * (torch.arange(output.shape[1]) < 2048)[:, None]


def steeper_when_recomputed(_, __, output):
    return output * (2 if torch._C._current_graph_task_id() != -1 else 1)


LONG_FAULTS = {
    "positions": FastPath("faulty", rounded_positions),
    "the batch's size": hooking("mlp", zero_past_a_size),
    "a sequence's length": setting("attention", lambda *qkv: plain_attention(*qkv[:3], replace(qkv[3], window=2048))),
}


@pytest.mark.parametrize("fault", LONG_FAULTS)
def test_a_fault_past_2048_tokens_is_caught_in_runs_that_reach_it(fault, monkeypatch):
    faulty_paths(monkeypatch, LONG_FAULTS[fault])
    model = long_model()
    for layer in model.model.layers:  # attention as sharp as a trained model's, so that positions matter
        layer.self_attn.q_proj.weight.data *= 3
    assert checked(deepcopy(model), "bf16", passes=PassShapes(500, 600))[0].plan.fast_paths == ("faulty", "sound")
    scorer, notices = checked(model, "bf16", passes=LONG)
    assert scorer.plan.fast_paths == ("sound",) and scorer.packing.packed and "for faulty is off" in notices


def test_a_fault_under_checkpointing_alone_is_caught(monkeypatch):
    faulty_paths(monkeypatch, hooking("up_proj", steeper_when_recomputed))
    assert checked(make_model(), "fp32")[0].plan.fast_paths == ("faulty", "sound")
    scorer, notices = checked(make_model(), "fp32", memory=CHECKPOINTING)
    assert scorer.plan.fast_paths == ("sound",) and "its gradients for" in notices
    assert scorer.base.is_gradient_checkpointing


def test_checkpointing_that_changes_the_gradients_is_refused():
    model = make_model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(steeper_when_recomputed)
    with pytest.raises(InputError, match="other results with activation checkpointing"):
        checked(model, "fp32", memory=CHECKPOINTING)


def test_wrong_tiles_are_refused(monkeypatch):
    tiled = checkpointing._tiled
    monkeypatch.setattr(checkpointing, "_tiled", lambda *a: tiled(*a) * (1.5 if a[3].shape[:-1].numel() > a[2] else 1))
    with pytest.raises(InputError, match="other results with the MLP in tiles"):
        checked(make_model(), "fp32", memory=CheckpointConfig(mlp_tile_tokens=64), passes=PassShapes(100, 200))


def test_a_fault_in_training_mode_alone_is_caught(monkeypatch):
    faulty_paths(monkeypatch, setting("dropout_kernel", lambda values, *_: values))
    scorer, _ = checked(make_model("gpt2"), "fp32", passes=PassShapes(dropout=True))
    assert scorer.plan.fast_paths == ("sound",) and scorer.packing.packed


def bound_rotation(rotary):
    """A kernel with an argument bound to it, as a GPU's is. The compiler guards such arguments by name."""
    return partial(lambda kind, *arguments, **keywords: kind.own(*arguments, **keywords), rotary)


@pytest.mark.parametrize(("wrong", "packing"), [(False, True), (True, False)])
def test_compiled_blocks_are_checked_as_they_will_run(wrong, packing, monkeypatch):
    """Packed, a CPU's attention divides a block's graph. The simulated GPU's is traced with it."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [each + 0.1 if wrong and torch.is_tensor(each) else each for each in graph(*inputs)]

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    rotary = FastPath("rotary", lambda scorer: matching.replace_rotary(scorer.model, bound_rotation))
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: [rotary, compiled.FAST_PATH])
    config = {"compile": True, "packing": packing, "memory": CHECKPOINTING, "passes": PassShapes(60, 100, dropout=True)}
    scorer, notices = checked(make_model(num_hidden_layers=1), "fp32", **config)
    assert scorer.plan.fast_paths == (("rotary",) if wrong else ("rotary", "compiled blocks"))
    assert graphs and ("blocks is off" in notices) == ("differ from" in notices) == wrong

    graphs.clear()
    batch = build_batch([Tree((TokenPath.of(range(start, 40)),)) for start in range(5)], scorer.packing)
    scorer.train()(batch).log_probs.sum().backward()
    assert not graphs


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("packing", [True, False])
def test_a_runs_own_size_and_savings_raise_no_false_alarm(family, packing, tmp_path):
    memory = CheckpointConfig(gradient_checkpointing=True, offload_checkpoints=True, mlp_tile_tokens=64)
    passes = PassShapes(100, 300, dropout=True)
    scorer, notices = checked(save_family(tmp_path, family)[1], "bf16", memory=memory, passes=passes, packing=packing)
    assert scorer.packing.packed == packing and "is off:" not in notices.replace("packing is off", "")
    assert "fast path" not in notices and "start-up check" not in notices


def test_running_out_of_memory_is_no_mismatch(monkeypatch):
    def crowded(_, __, output):
        if output.shape[1] > 400:
            raise torch.OutOfMemoryError("CUDA out of memory")

    faulty_paths(monkeypatch, hooking("mlp", crowded))
    scorer, notices = checked(make_model(), "fp32", passes=PassShapes(100, 1200))
    assert scorer.plan.fast_paths == ("faulty", "sound") and scorer.packing.packed
    assert "ran out of memory on a pass of 1,200 tokens, so it was made on 300" in notices


def test_a_kernel_that_falls_back_is_not_listed(monkeypatch):
    @falls_back_to(linear_head, "the head")
    def unbuildable(*_):
        raise RuntimeError("Failed to find C compiler")

    faulty_paths(monkeypatch, setting("head_kernel", unbuildable))
    scorer, notices = checked(make_model(), "fp32")
    assert scorer.plan.fast_paths == ("sound",) and "C compiler" in notices and "slower one" not in notices


def test_tf32_leaves_the_rotary_angles_exact():
    model = make_model()
    seen = {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen[func.__name__] = torch.get_float32_matmul_precision()
            return func(*args, **kwargs or {})

    undo = tf32.FAST_PATH.apply(Scorer(model, CPU, torch.float32))
    try:
        with Watch():
            model(torch.arange(5)[None])
    finally:
        undo()
    assert (seen["cos"], seen["linear"], torch.get_float32_matmul_precision()) == ("highest", "high", "highest")


def test_an_adopted_plan_is_frozen():
    scorer, _ = checked(make_model(), "fp32")
    with pytest.raises(RuntimeError, match="cannot be changed"):
        scorer.adopt(ExecutionPlan())
    with pytest.raises(RuntimeError, match="cannot be changed"), scorer.trying(ExecutionPlan()):
        pass


def test_a_model_that_is_noisier_than_the_ceiling_is_not_refused_and_that_is_said(monkeypatch):
    monkeypatch.setitem(tolerance.CEILINGS, torch.bfloat16, tolerance.Bounds(1e-6, 1e-6))
    _, notices = checked(make_model(), "bf16", memory=CHECKPOINTING)
    assert "finds only gross errors" in notices


def test_the_summary_leaves_out_savings_that_the_model_cannot_take():
    model = make_model("mixtral")
    config = CheckpointConfig(gradient_checkpointing=True, offload_checkpoints=True, mlp_tile_tokens=64)
    assert config.in_effect(model).describe(2) == ["activation checkpointing", "checkpoints in host memory"]
    model.supports_gradient_checkpointing = False
    assert config.in_effect(model).describe(2) == []


@pytest.mark.parametrize("wrong", [False, True])
def test_checkpointing_that_a_run_turns_to_later_is_checked(wrong, tiny_gpt2, monkeypatch):
    def cramped(module, inputs, output):
        if output.shape[1] > 100 and not trainer.engine.scorer.base.is_gradient_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return steeper_when_recomputed(module, inputs, output) if wrong else output

    settings = {"model": tiny_gpt2, "precision": "fp32", "lora_r": 2, "gradient_checkpointing": False}
    rows = [{"text": "red cat " * 60}]
    roomy, trainer = truetune.Trainer(**settings), truetune.Trainer(**settings)
    trainer.engine.scorer.base.transformer.h[0].mlp.c_fc.register_forward_hook(cramped)
    if wrong:
        for _ in range(2):  # a caller who goes on does not get what was refused
            with pytest.raises(truetune.TruetuneError, match="with activation checkpointing the model gives other"):
                trainer.forward_backward(rows)
        return
    for each in roomy, trainer:
        each.forward_backward(rows)
        each.optim_step(1e-3)
    assert trainer.engine.scorer.base.is_gradient_checkpointing
    torch.testing.assert_close(trainer.model.state_dict(), roomy.model.state_dict(), atol=1e-5, rtol=0)
