import pytest
import torch

from truetune.config import RunConfig
from truetune.model.layers.heads import HeadCall, LogitTransform, linear_head
from truetune.model.precision import choose_precision, inference_precision, why_not_fp16


@pytest.mark.parametrize(
    ("capability", "trained_in", "expected"),
    [((7, 5), "fp16", "fp16"), ((7, 5), "bf16", "fp32"), ((9, 0), "fp16", "bf16")],
)
def test_a_card_with_no_bf16_loads_a_run_in_its_own_fp16(monkeypatch, capability, trained_in, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert inference_precision(torch.device("cuda"), trained_in) == expected


@pytest.mark.parametrize(
    ("capability", "model_type", "expected"),
    [((7, 5), "llama", "fp16"), ((7, 5), "gemma3_text", "fp32"), ((6, 1), "llama", "fp32"), ((8, 0), "gemma2", "bf16")],
)
def test_a_run_takes_the_fastest_precision_that_suits_its_card_and_model(monkeypatch, capability, model_type, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert choose_precision(None, torch.device("cuda"), why_not_fp16(RunConfig(), model_type) is None) == expected


def test_fp16_is_no_default_under_deepspeed():
    assert "DeepSpeed" in why_not_fp16(RunConfig.of(deepspeed="zero.json"), "llama")


def test_a_low_loss_scale_keeps_an_fp16_heads_gradient_finite():
    hidden = torch.full((1000, 4), 200.0)  # as large as GPT-2's last states, and all before one unlikely token
    targets = torch.zeros(1000, dtype=torch.long)
    weight = torch.zeros(8, 4, requires_grad=True)
    (expected,) = torch.autograd.grad((hidden @ weight.T).log_softmax(1)[:, 0].sum() / 16, weight)

    with torch.autocast("cpu", torch.float16):
        log_probs = linear_head(hidden, weight, None, HeadCall(targets, LogitTransform(), equal_weights=True))
    (gradient,) = torch.autograd.grad(log_probs.sum() / 16, weight)
    torch.testing.assert_close(gradient, expected, rtol=2e-3, atol=0)
