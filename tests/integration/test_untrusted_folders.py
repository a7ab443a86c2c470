"""No command runs what a folder's files name. Each planted pickle would make a marker folder in the test's own."""

import io
import json
import os
import pickle
import pickletools
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import truetune
from tests.helpers.layout_runs import Runs
from tests.helpers.workers import on_workers, train_on
from tests.integration.test_released_46ac0d5 import train_again, weights, workspace  # noqa: F401
from truetune import files
from truetune.cli.main import main
from truetune.distributed.engines.deepspeed import ZeroEngine
from truetune.runs.checkpoint_model import as_model

CHECKPOINT = Path("runs/prompted-stopped/checkpoints/step-2")


class Planted:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def renew_checksums(checkpoint):
    """Whoever wrote the folder wrote these too."""
    record = checkpoint / "checksums.json"
    record.write_text(json.dumps({name: files.checksum(checkpoint / name) for name in json.loads(record.read_text())}))


def plant_in_the_index(marker):
    (CHECKPOINT / ".metadata").write_bytes(pickle.dumps(Planted(marker)))


def plant_in_the_tensors(marker):
    index = pickle.loads((CHECKPOINT / ".metadata").read_bytes())
    torch.save(Planted(marker), content := io.BytesIO())
    for place in index.storage_data.values():
        place.offset, place.length = 0, len(content.getvalue())
    (CHECKPOINT / "__0_0.distcp").write_bytes(content.getvalue())
    (CHECKPOINT / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("plant", [plant_in_the_index, plant_in_the_tensors])
def test_a_released_checkpoint_is_read_through_an_allow_list(workspace, capsys, plant):  # noqa: F811
    plant(marker := workspace / "marker")
    renew_checksums(CHECKPOINT)
    for command in (
        f"chat {CHECKPOINT} --prompt cat",
        f"export {CHECKPOINT} --to out",
        f"eval {CHECKPOINT}",
        f"inspect --model {CHECKPOINT} --data sft.jsonl",
        "train runs/prompted-stopped/run.yaml",
    ):
        status = main(command.split())
        assert not marker.exists(), command
        assert status == 2 and "Nothing in it was run" in capsys.readouterr().err, command


@pytest.mark.parametrize(
    ("folder", "name"), [("base", "pytorch_model.bin"), ("runs/stream-finished", "adapter_model.bin")]
)
def test_weights_in_a_pickle_are_not_run(workspace, folder, name):  # noqa: F811
    shutil.copytree(folder, "other", ignore=shutil.ignore_patterns("*.safetensors", "run.yaml", "state.json"))
    torch.save({"weight": Planted(marker := workspace / "marker")}, Path("other", name))
    for command in ("chat other --prompt cat", "export other --to out", "eval --model other --data sft.jsonl"):
        assert main(command.split()) == 2 and not marker.exists(), command


def is_pickle(file):
    try:
        return zipfile.is_zipfile(file) or bool(list(pickletools.genops(file.read_bytes())))
    except ValueError:
        return False


def test_a_new_checkpoint_holds_no_pickle(workspace):  # noqa: F811
    train_again("runs/prompted-stopped")
    assert sum(map(is_pickle, filter(Path.is_file, CHECKPOINT.iterdir()))) == 2
    written = list(CHECKPOINT.with_name("step-5").iterdir())
    assert written and not any(map(is_pickle, written))


def _train_and_save_as_released(settings):
    """Also have DeepSpeed write its own files, as release 46ac0d5 did."""
    state_blocks = ZeroEngine.state_blocks

    def both(engine):
        folder = f"{settings['output_dir']}/.released"
        engine._engine.save_checkpoint(folder, "deepspeed", save_latest=False, exclude_frozen_parameters=True)
        return state_blocks(engine)

    ZeroEngine.state_blocks = both
    return truetune.train(**settings)


@pytest.mark.parametrize(("stage", "method"), [(2, {}), (3, {"lora_r": 2})])
def test_deepspeeds_files_are_read_and_not_run(tmp_path, stage, method):
    pytest.importorskip("deepspeed")
    runs = Runs(tmp_path)
    settings = runs.settings("llama", "sft", save_steps=1, max_steps=1) | runs.zero(stage) | method
    checkpoint = on_workers(2, _train_and_save_as_released, settings)[0].output_dir / "checkpoints/step-1"
    assert not any(map(is_pickle, filter(Path.is_file, checkpoint.iterdir())))
    for file in [*checkpoint.glob("*.tensors"), checkpoint / "tensors.json"]:
        file.unlink()
    shutil.copytree(checkpoint.parents[1] / ".released", checkpoint, dirs_exist_ok=True)
    (checkpoint / "zero.json").write_text(json.dumps({"format_version": 1, "stage": stage, "processes": 2}))
    progress = json.loads((checkpoint / "progress.json").read_text())
    (checkpoint / "progress.json").write_text(json.dumps(progress | {"format_version": 3}))
    (checkpoint / "checksums.json").unlink()
    (checkpoint / "checksums.json").write_text(json.dumps(dict.fromkeys(files.names_in(checkpoint))))
    renew_checksums(checkpoint)
    longer = shutil.copytree(checkpoint.parents[1], tmp_path / "longer")
    assert train_on(2, **settings | {"max_steps": 2, "output_dir": str(longer)}).steps == 2
    torch.testing.assert_close(weights(as_model(str(longer / "checkpoints/step-1"))), weights(checkpoint.parents[1]))
    as_a_model = weights(as_model(str(longer / "checkpoints/step-2")))
    torch.testing.assert_close(as_a_model, weights(longer), rtol=0, atol=0)
    for file in checkpoint.glob("deepspeed/*optim_states.pt"):
        torch.save(Planted(marker := tmp_path / "marker"), file)
    renew_checksums(checkpoint)
    with pytest.raises(truetune.InputError, match="Nothing in them was run"):
        train_on(2, **settings | {"max_steps": 2})
    with pytest.raises(truetune.InputError, match="Nothing in them was run"):
        truetune.export(checkpoint, tmp_path / "out")
    assert not marker.exists()
