"""`state_dict` and `load_state_dict`: a Trainer that goes on from a state takes the steps of one that never stopped."""

import pytest
import torch

import truetune
from tests.helpers.tiny import pair_rows, sft_rows

PLAIN = {"precision": "fp32", "fast_paths": False, "learning_rate": 1e-2, "max_steps": 4}


def take_steps(trainer, rows, count):
    lines = []
    for _ in range(count):
        trainer.forward_backward(rows)
        lines.append(trainer.optim_step())
    return lines


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (sft_rows(3), {"fast_paths": True}),
        (pair_rows(3), {"lora_r": 2}),
        (pair_rows(3), {}),
        (sft_rows(3), {"optim": "muon"}),
        (sft_rows(3), {"optim": "adafactor"}),
        (sft_rows(3), {"optim": "adamw_8bit"}),
        (sft_rows(3), {"optim": "adamw_kahan", "precision": "bf16"}),
    ],
    ids=["fused-adamw", "dpo-lora", "dpo-full", "muon", "adafactor", "8bit", "kahan"],
)
def test_a_new_trainer_goes_on_to_the_same_bits(tiny_llama, tmp_path, rows, settings):
    unbroken = truetune.Trainer(model=tiny_llama, **PLAIN | settings)
    take_steps(unbroken, rows, 2)
    state = unbroken.state_dict()
    expected = take_steps(unbroken, rows, 2)
    torch.save(state, tmp_path / "state.pt")  # after more steps, so it must be a copy

    resumed = truetune.Trainer(model=tiny_llama, **PLAIN | settings)
    resumed.forward_backward(rows[:1])  # these gradients must go
    resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert take_steps(resumed, rows, 2) == expected
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_a_state_that_does_not_fit_changes_nothing(tiny_llama):
    trainer = truetune.Trainer(model=tiny_llama, lora_r=2, **PLAIN)
    take_steps(trainer, sft_rows(2), 1)
    before = trainer.state_dict()
    wrong = {
        "trained weight .*lora": truetune.Trainer(model=tiny_llama, lora_r=4, **PLAIN).state_dict(),
        "optimizer is SGD": truetune.Trainer(model=tiny_llama, lora_r=2, optim="sgd", **PLAIN).state_dict(),
        "Upgrade truetune": before | {"format_version": 2},
        "something else": trainer.model.state_dict(),
    }
    for words, state in wrong.items():
        with pytest.raises(truetune.InputError, match=words):
            trainer.load_state_dict(state)
    after = trainer.state_dict()
    assert after["steps"] == 1
    for part in ("weights", "optimizer"):
        torch.testing.assert_close(after["engine"][part], before["engine"][part], rtol=0, atol=0)
