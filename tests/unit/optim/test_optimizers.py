import copy

import pytest
import torch

from tests.helpers.tiny import make_model
from truetune.config import RunConfig
from truetune.notices import recorded_notices
from truetune.optim import optimizers
from truetune.optim.muon import orthogonalize
from truetune.optim.optimizers import OptimizerConfig, build_optimizer


def build(model, optim):
    return build_optimizer(model, OptimizerConfig(optim, learning_rate=1e-2, weight_decay=0.1), torch.device("cpu"))


def names_where(model, optimizer, key):
    chosen = {id(parameter) for group in optimizer.param_groups if group[key] for parameter in group["params"]}
    return {name for name, parameter in model.named_parameters() if id(parameter) in chosen}


def take_steps(model, optimizers, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("cohere", {"use_qk_norm": True}), ("gpt_oss", {"num_local_experts": 4, "head_dim": 8})],
)
def test_norms_and_biases_do_not_decay(family, options):
    model = make_model(family, **options)
    optimizer = build(model, "adamw")
    names = {name for name, _ in model.named_parameters()}
    exempt = {name for name in names if any(word in name for word in ("norm", "ln_", "bias", "sinks"))}
    assert names_where(model, optimizer, "weight_decay") == names - exempt
    assert optimizer.defaults["fused"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_muon_equals_torchs_muon_and_adamw(family):
    model = make_model(family, tie_word_embeddings=False)
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    ours = build(model, "muon")
    hidden = {name for name, p in reference.named_parameters() if p.ndim == 2 and (".h." in name or ".layers." in name)}
    assert names_where(model, ours, "muon") == hidden
    matrices = [p for name, p in reference.named_parameters() if name in hidden]
    rest = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for n, p in reference.named_parameters() if n not in hidden
    ]
    theirs = [torch.optim.Muon(matrices, 1e-2, 0.1, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, 1e-2)]
    take_steps(model, [ours], range(3))
    take_steps(reference, theirs, range(3))
    for (name, mine), other, before in zip(
        model.named_parameters(), reference.parameters(), start.parameters(), strict=True
    ):
        tolerance = 0.05 if name in hidden else 1e-4  # torch iterates in bf16
        assert (mine - other).norm() <= tolerance * (other - before).norm(), name


def test_stacked_experts_are_orthogonalised_one_by_one():
    stack = (
        torch.randn(3, 24, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-3, 1, 50])[:, None, None]
    )
    together = orthogonalize(stack)
    torch.testing.assert_close(together, torch.stack([orthogonalize(matrix) for matrix in stack]))
    assert (torch.linalg.svdvals(together) - 1).abs().max() < 0.35
    model = make_model("mixtral", num_local_experts=4)
    assert "model.layers.0.mlp.experts.gate_up_proj" in names_where(model, build(model, "muon"), "muon")


@pytest.mark.parametrize("optim", ["muon", "adamw_8bit"])
def test_state_dict_resumes_exactly(optim):
    model = make_model(intermediate_size=128)
    optimizer = build(model, optim)
    take_steps(model, [optimizer], range(2))
    reference = copy.deepcopy(model)
    resumed = build(reference, optim)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    take_steps(model, [optimizer], [2])
    take_steps(reference, [resumed], [2])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_8bit_state_is_real_and_spares_embeddings():
    pytest.importorskip("bitsandbytes", "0.51")  # 0.48 has these optimizers on a GPU only
    model = make_model(intermediate_size=128)
    with recorded_notices() as notices:
        optimizer = build(model, "paged_adamw_8bit")
    take_steps(model, [optimizer], [0])
    assert optimizer.state[model.model.layers[0].mlp.up_proj.weight]["state1"].dtype == torch.uint8
    assert optimizer.state[model.model.embed_tokens.weight]["state1"].dtype == torch.float32
    assert "adamw_8bit, which is not paged" in notices[0].text


@pytest.mark.parametrize("optim", ["paged_adamw_32bit", "adamw_8bit"])
def test_a_fallback_is_named(optim, monkeypatch):
    monkeypatch.setattr(optimizers, "_fails_on", lambda kind, device: "no kernel")
    with recorded_notices() as notices:
        assert type(build(make_model(), optim)) is torch.optim.AdamW
    assert optim in notices[0].text
    assert "torch's AdamW" in notices[0].text


def test_the_config_has_the_defaults_of_the_settings():
    assert OptimizerConfig.of(RunConfig()) == OptimizerConfig()
