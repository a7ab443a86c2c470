import signal
from types import SimpleNamespace

import pytest

import truetune
from tests.helpers.layout_runs import DDP, FSDP, assert_same_updates, saved_weights
from tests.helpers.vision import image_rows, save_vision_model
from tests.helpers.workers import train_on
from truetune.errors import Interrupted

# In steps of two on two ranks: both have images, then neither has, then one has, then one has no row.
IMAGES = ((4,), (1, 2), (), (), (0,), (), (3,))


def assert_same(found, expected, start):
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=2e-4)
    assert_same_updates(saved_weights(found), saved_weights(expected), start, 2e-3)


@pytest.mark.parametrize(
    ("layout", "family", "more"),
    [
        (DDP, "idefics3", {"freeze_vision_tower": False, "lora_r": 2}),
        (FSDP, "qwen3_vl", {"freeze_vision_tower": False, "objective": "dpo", "gradient_checkpointing": True}),
    ],
    ids=["ddp", "fsdp"],
)
def test_ranks_with_and_without_images_train_as_one_process_and_resume(layout, family, more, tmp_path):
    model, (data, _) = save_vision_model(tmp_path / "model", family), image_rows(tmp_path, "objective" in more, IMAGES)
    start = {"model": model, "precision": "fp32", "device": "cpu"} | more
    settings = start | {"data": data, "batch_size": 2, "shuffle": False, "learning_rate": 3e-3, "adam_epsilon": 1e-3}
    settings |= {"sample_max_new_tokens": 1}
    first = saved_weights(SimpleNamespace(output_dir=truetune.Trainer(**start).save(tmp_path / "start")))
    alone = truetune.train(output_dir=tmp_path / "alone", **settings)
    with pytest.raises(Interrupted, match="step 1"):
        truetune.train(
            output_dir=tmp_path / "run", callbacks=[lambda _: signal.raise_signal(signal.SIGTERM)], **settings
        )
    assert_same(train_on(2, output_dir=str(tmp_path / "run"), **settings | layout), alone, first)
