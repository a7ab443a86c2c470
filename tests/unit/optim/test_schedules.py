import pytest
import torch
from transformers import get_scheduler

from truetune.config import TrainingSettings
from truetune.errors import InputError
from truetune.notices import recorded_notices
from truetune.optim.schedules import learning_rate_schedule

PEAK, STEPS = 3e-4, 40


def rates(name, **settings):
    schedule = learning_rate_schedule(TrainingSettings(lr_scheduler_type=name, learning_rate=PEAK, **settings), STEPS)
    return [schedule(step) for step in range(1, STEPS + 1)]


def trainer_rates(name, warmup, **options):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=PEAK)
    scheduler = get_scheduler(name, optimizer, warmup, STEPS, options)
    used = []
    for _ in range(STEPS):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return used


@pytest.mark.parametrize("warmup", [0, 7, STEPS + 5])
@pytest.mark.parametrize(
    "name",
    ["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"],
)
def test_equals_hugging_face(name, warmup):
    assert rates(name, warmup_steps=warmup) == pytest.approx(trainer_rates(name, warmup), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "settings", "their_name", "options"),
    [
        ("cosine", {}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_with_min_lr", {}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("linear", {}, "polynomial", {"lr_end": PEAK / 10}),
        ("polynomial", {}, "polynomial", {"lr_end": PEAK / 10}),
        ("warmup_stable_decay", {}, "warmup_stable_decay", {"num_decay_steps": 8, "min_lr_ratio": 0.1}),
        (
            "warmup_stable_decay",
            {"decay_steps": 11},
            "warmup_stable_decay",
            {"num_decay_steps": 11, "min_lr_ratio": 0.1},
        ),
    ],
)
def test_a_floor_equals_hugging_face(name, settings, their_name, options):
    ours = rates(name, warmup_steps=5, min_lr_ratio=0.1, **settings)
    assert ours == pytest.approx(trainer_rates(their_name, 5, **options), rel=1e-12)


def test_exponential_falls_by_one_ratio_to_its_floor():
    values = rates("exponential", warmup_steps=4, min_lr_ratio=0.1)[4:]
    assert values == pytest.approx([PEAK * 0.1 ** (done / 36) for done in range(36)])


def test_inverse_sqrt_stops_at_the_floor():
    assert rates("inverse_sqrt", warmup_steps=2, min_lr_ratio=0.5)[8:] == pytest.approx([PEAK / 2] * 32)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("constant", {"warmup_steps": 3}, "warmup_steps is ignored"),
        ("constant_with_warmup", {"min_lr_ratio": 0.1}, "min_lr_ratio is ignored"),
        ("cosine", {"decay_steps": 5}, "decay_steps is ignored"),
        ("linear", {"warmup_steps": 100}, "never gets to its peak"),
        ("exponential", {}, "ends at 1%"),
    ],
)
def test_says_what_has_no_effect(name, settings, words):
    with recorded_notices() as notices:
        rates(name, **settings)
    assert len(notices) == 1
    assert words in str(notices[0])


def test_phases_longer_than_the_run_are_refused():
    with pytest.raises(InputError, match="do not fit"):
        rates("warmup_stable_decay", warmup_steps=20, decay_steps=30)
