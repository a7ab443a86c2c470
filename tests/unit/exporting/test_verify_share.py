"""Telling a wrong scale from rounding, where plain rounding is as large as the run's change."""

import pytest
import torch

from truetune.exporting.drift import Predictions
from truetune.exporting.verification.scores import _distances, _Place


def distances(scale, noise, seed, answers=8):
    """Each model's logits are the base's, plus a share of the run's change, plus noise."""
    base, change, plain, own = torch.randn(4, 96, 200, generator=torch.Generator().manual_seed(seed))

    def predicted(added):
        return Predictions(torch.empty(0), torch.empty(0), (3 * base + added).log_softmax(-1), [])

    top = predicted(scale * change + noise * own).distributions.topk(5)
    likeliest = [dict(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
    places = [_Place(row % answers, row // answers, 0, each) for row, each in enumerate(likeliest)]
    return _distances(places, predicted(change), predicted(change + plain), predicted(0))


@pytest.mark.parametrize("noise", [0.1, 0.4, 1.0, 1.5])
def test_a_right_export_passes_however_it_was_rounded(noise):
    assert all(distances(1, noise, seed).agrees for seed in range(20))


@pytest.mark.parametrize("scale", [0, 0.5, 2])
def test_another_scale_shows_in_a_calibrated_export(scale):
    for seed in range(20):
        found = distances(scale, 0.35, seed)
        assert found.endpoint < found.allowed and not found.agrees
        assert found.share == pytest.approx(scale, abs=0.25)


def test_one_answer_settles_nothing():
    found = distances(0.5, 0.35, seed=0, answers=1)
    assert found.agrees and found.share_margin > 1
