"""The start-up check, with faults planted in the model and in the fast paths."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.architectures import save_family
from tests.helpers.tiny import make_model
from truetune import console
from truetune.errors import InputError
from truetune.kernels import probe, startup_check
from truetune.kernels.fast_path import FastPath
from truetune.model.attention import plain_attention
from truetune.model.heads import linear_head
from truetune.model.loading import load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.source import resolve_source
from truetune.settings import Settings

CPU = torch.device("cpu")
either_precision = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def checked(model, precision):
    scorer = Scorer(model, CPU, DTYPES[precision])
    with console.recorded_notices() as notices:
        startup_check.configure(scorer, Settings(model="m", precision=precision))
    return scorer, " ".join(notices)


def mixing(shift, weight):
    """A model in which each token takes a little from another in its row."""
    model = make_model()
    padding = (0, 0, shift, -shift)
    model.model.layers[0].register_forward_hook(lambda _, __, x: x + weight * torch.nn.functional.pad(x, padding))
    return model


def setting(name, value):
    return lambda scorer: scorer.replan(**{name: value})


def hooking(ending, hook):
    def apply(scorer):
        hooks = [part.register_forward_hook(hook) for name, part in scorer.named_modules() if name.endswith(ending)]
        return lambda: [handle.remove() for handle in hooks]

    return apply


def steeper(values):
    """The same values, with twice the gradient."""
    return values + (values - values.detach())


FAULTS = {
    "a wrong scale": setting("attention", lambda q, k, v, call: plain_attention(q, k, v, replace(call, scale=1.0))),
    "a wrong key gradient": setting("attention", lambda q, k, v, call: plain_attention(q, steeper(k), v, call)),
    "a wrong head gradient": setting("head_kernel", lambda h, w, b, call: linear_head(steeper(h), w, b, call)),
    "NaN": setting("attention", lambda *call: plain_attention(*call) * torch.nan),
    "a crash": setting("attention", None),
    "a wrong gradient of LoRA's A": hooking("q_proj.lora_A.default", lambda _, __, out: steeper(out)),
}


@either_precision
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_fast_path_is_turned_off_alone(fault, precision, tiny_llama, monkeypatch):
    paths = [FastPath("faulty", FAULTS[fault]), FastPath("sound", lambda _: lambda: None)]
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: paths)
    settings = Settings(model=tiny_llama, precision=precision, lora_r=2 if "LoRA" in fault else None)
    scorer, notices = checked(load_model(resolve_source(settings), settings, CPU, 384), precision)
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
    monkeypatch.setitem(probe._USUAL, torch.bfloat16, probe.Limits(1e-6, 1e-6))
    scorer, notices = checked(make_model(), "bf16")
    assert scorer.packing.packed and "is off" not in notices


def test_a_sound_model_costs_four_short_passes():
    model, passes = make_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: passes.append(inputs["input_ids"].numel()), with_kwargs=True)
    checked(model, "fp32")
    assert len(passes) <= 4 and sum(passes) < 128
