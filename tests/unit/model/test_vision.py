import functools
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.oracle import ONE_SGD_STEP
from tests.helpers.tiny import step_lines
from tests.helpers.vision import FAMILIES, Own, image_rows, picture, save_vision_model
from truetune.errors import InputError
from truetune.model import vision


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


def trainer_of(folder, **settings):
    return truetune.Trainer(model=folder, precision="fp32", optim="sgd", max_grad_norm=0, **settings)


@pytest.mark.parametrize(
    ("family", "packing"), [*((family, True) for family in FAMILIES), ("gemma3", False), ("qwen3_vl", False)]
)
def test_sft_and_dpo_equal_the_models_own_forward(family, packing, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, chats), (_, pairs), own = image_rows(tmp_path), image_rows(tmp_path, True), Own(models(family), tmp_path)
    trainer = trainer_of(models(family), packing=packing, freeze_vision_tower=False)
    assert trainer.engine.scorer.packing.packed == packing

    trainer.forward_backward(pairs)
    ratios = torch.stack([own.log_probs(row, "chosen").sum() - own.log_probs(row, "rejected").sum() for row in pairs])
    loss, found = -F.logsigmoid(0.1 * (ratios - ratios.detach())).mean(), trainer.optim_step(0.0)
    assert (found["loss"], found["grad_norm"]) == pytest.approx((loss.item(), own.gradient_norm(loss, True)), rel=1e-4)

    trainer.forward_backward(chats)
    loss, found = -torch.cat([own.log_probs(row) for row in chats]).mean(), trainer.optim_step(0.0)
    assert (found["loss"], found["grad_norm"]) == pytest.approx((loss.item(), own.gradient_norm(loss, True)), rel=1e-4)

    before = trainer.log_probs(chats)
    picture(8).save("4.png")  # another picture, with the same tokens
    after = trainer.log_probs(chats)
    moved = [float((one - other).abs().max()) for one, other in zip(before, after, strict=True)]
    assert moved.pop(1) > 1e-3 and max(moved) < 1e-5


def test_a_run_freezes_the_tower_and_encodes_each_image_once(models, tmp_path, monkeypatch):
    (data, rows), own, encoded = image_rows(tmp_path), Own(models("qwen3_vl"), tmp_path), []
    kind = type(own.model.model)
    loss = -torch.cat([own.log_probs(row) for row in rows]).mean()
    encode = kind.get_image_features
    monkeypatch.setattr(kind, "get_image_features", lambda *a, **k: encoded.append(1) or encode(*a, **k))
    settings = ONE_SGD_STEP | {"max_steps": 2, "batch_size": len(rows), "gradient_checkpointing": True}
    truetune.train(model=models("qwen3_vl"), data=data, output_dir=tmp_path / "run", **settings)
    line = step_lines(tmp_path / "run")[0]
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), own.gradient_norm(loss, False)), rel=1e-4)
    assert len(encoded) == 5 + 2  # the distinct pictures, and the start-up check's own both ways
    after = Own(tmp_path / "run", tmp_path).model.state_dict()
    changed = {name for name, before in own.model.state_dict().items() if not torch.equal(before, after[name])}
    assert changed and not any("visual" in name for name in changed)


def test_kto_pairs_each_prompt_and_its_image_with_another_answer(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, rows), own, start = image_rows(tmp_path), Own(models("gemma3"), tmp_path), Own(models("gemma3"), tmp_path)
    trainer = trainer_of(own.model, lora_r=2)  # an object, whose copy must have the processor too
    labelled = [row | {"label": True} for row in rows]
    trainer.forward_backward(labelled)
    trainer.optim_step(1.0)
    crossed = [row | {"completion": rows[(at + 3) % 6]["completion"]} for at, row in enumerate(rows)]
    with torch.no_grad():
        ratios = [own.log_probs(row).sum() - start.log_probs(row).sum() for row in crossed]
    assert 0 < trainer.forward_backward(labelled)["kl"] == pytest.approx(sum(ratios).item() / 6, rel=1e-3)


def test_the_features_kept_are_bounded_and_a_pair_shares_its_image(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vision, "CACHE_BYTES", 2 * 9 * 32 * 4)
    trainer, (_, pairs) = trainer_of(models("gemma3"), lora_r=2), image_rows(tmp_path, True)
    seen = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0]))
    trainer.log_probs(pairs[:1])
    assert int((seen[0] == trainer.model.config.image_token_id).sum()) == 9
    trainer.log_probs(pairs)
    assert len(trainer.engine.scorer.plan.vision._cache) == 2


def test_a_placeholder_with_no_image_is_a_token_like_any_other(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer, (_, rows) = trainer_of(models("qwen3_vl")), image_rows(tmp_path)
    stray = {"input_ids": [5, trainer.model.config.image_token_id, 7, 8], "completion_mask": [0, 0, 1, 1]}
    alone = trainer.log_probs([stray]) + trainer.log_probs(rows[:1])
    torch.testing.assert_close(trainer.log_probs([stray, rows[0]]), alone)


def test_the_start_up_check_finds_faults_in_the_image_path(models, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, said_notices() as notices:
        patch.setattr(vision.Vision, "attention", lambda self, kernel, batch: kernel)
        assert not trainer_of(models("gemma3")).engine.scorer.packing.packed
    assert any("packing changes what it makes of an image" in notice for notice in notices)
    monkeypatch.setattr(vision.Vision, "_positions", lambda self, batch, *_: batch.position_ids)
    with pytest.raises(InputError, match="cannot be trained on images: its log-probs differ"):
        truetune.train(
            model=models("qwen3_vl"), data=image_rows(tmp_path)[0], output_dir=tmp_path / "run", precision="fp32"
        )


def test_a_teacher_must_prepare_images_as_the_student_does(models, tiny_llama, tmp_path):
    given = {"model": models("gemma3"), "data": image_rows(tmp_path)[0], "precision": "fp32", "max_steps": 1}
    teacher = shutil.copytree(models("gemma3"), tmp_path / "teacher")
    assert truetune.train(**given, teacher_model=teacher, output_dir=tmp_path / "run").loss == pytest.approx(
        0, abs=1e-6
    )
    file = teacher / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [0.1, 0.1, 0.1]}))
    with pytest.raises(InputError, match=r"prepares images otherwise .*\(image_mean\)"):
        truetune.plan(**given, teacher_model=teacher)
    with pytest.raises(InputError, match="takes no images"):
        truetune.plan(**given, teacher_model=tiny_llama)
