"""AdamW in 10 bytes a weight, beside torch's AdamW in fp32."""

import pytest
import torch

import truetune
from tests.helpers.tiny import sft_rows
from tests.helpers.workers import train_on
from truetune.optim.kahan import KahanAdamW
from truetune.optim.optimizers import scaled_step


def test_updates_below_a_weights_rounding_add_up_and_the_second_moment_decays():
    random = torch.Generator().manual_seed(0)
    start, drift = (1 + torch.rand(512, generator=random)).bfloat16(), torch.randn(512, generator=random)
    ours, exact, plain = (
        torch.nn.Parameter(start.to(dtype, copy=True)) for dtype in (torch.bfloat16, torch.float32, torch.bfloat16)
    )
    options = {"lr": 2e-4, "betas": (0.9, 0.999), "eps": 1e-8}
    optimizers = {
        ours: KahanAdamW([{"params": [ours], "weight_decay": 0.1}], **options, fuse=False),
        exact: torch.optim.AdamW([exact], **options, weight_decay=0.1),
        plain: torch.optim.AdamW([plain], **options, weight_decay=0.1),
    }
    for step in range(600):
        gradient = (drift + torch.randn(512, generator=random)) * (1 if step < 200 else 0.3)
        for weight, optimizer in optimizers.items():
            weight.grad = gradient.to(weight.dtype, copy=True)
            scaled_step(optimizer, [weight.grad], 0.5)
    state, moved = optimizers[ours].state[ours], exact - start
    assert (ours + state["compensation"].float() - exact).norm() < 0.02 * moved.norm() < 0.05 * (plain - exact).norm()
    assert state["exp_avg_sq"].float().mean().item() == pytest.approx(
        optimizers[exact].state[exact]["exp_avg_sq"].mean().item(), rel=0.01
    )
    assert sum(each.element_size() for each in (ours, ours.grad, *state.values()) if torch.is_tensor(each)) == 10


def test_a_run_learns_as_in_fp32_under_fsdp_and_from_a_checkpoint(tiny_llama, tmp_path):
    settings = {"model": tiny_llama, "data": sft_rows(16), "batch_size": 4, "max_steps": 6, "lr": 3e-3, "device": "cpu"}
    exact = truetune.train(**settings, precision="fp32", output_dir=tmp_path / "exact")
    settings |= {"optim": "adamw_kahan", "save_steps": 3, "output_dir": str(tmp_path / "run")}

    def crash(line):
        assert line["step"] < 5

    with pytest.raises(AssertionError):
        truetune.train(**settings, callbacks=[crash])
    resumed = train_on(2, **settings, fsdp=True)
    assert exact.metrics[0]["loss"] - exact.loss > 0.5
    assert [line["loss"] for line in resumed.metrics] == pytest.approx(
        [line["loss"] for line in exact.metrics], abs=0.02
    )
