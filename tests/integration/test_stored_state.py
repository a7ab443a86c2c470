"""A run's files and its base, damaged, changed or moved between two commands."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import truetune
from tests.helpers.tiny import make_model, make_tokenizer, pair_rows, sft_rows, write_jsonl
from tests.integration.test_resume import assert_same_bits, contents, on_call
from truetune.cli.main import main
from truetune.distributed.engines.engine import Engine
from truetune.model.writing import writer
from truetune.runs import checkpoints, saving
from truetune.runs.checkpoint_model import as_model
from truetune.runs.checkpoint_writer import CheckpointWriter
from truetune.runs.folder import RunFolder
from truetune.training import worker

QUICK = {"precision": "fp32", "fast_paths": False, "batch_size": 2, "learning_rate": 0.01, "sample_max_new_tokens": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A base in several shards, and an adapter's run on it twice: finished, and stopped after two of three steps."""
    root = tmp_path_factory.mktemp("stored")
    make_model().save_pretrained(root / "base", max_shard_size="60KB")
    make_tokenizer().save_pretrained(root / "base")
    settings = {"model": root / "base", "data": write_jsonl(root / "rows.jsonl", sft_rows(6)), "lora_r": 2, **QUICK}
    settings |= {"eval_data": write_jsonl(root / "held.jsonl", sft_rows(2, seed=1)), "max_steps": 3, "save_steps": 1}
    truetune.train(**settings, output_dir=root / "finished")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(truetune.Interrupted):
        on_call(patch, Engine, "update", 2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        truetune.train(**settings, output_dir=root / "stopped")
    return root


@pytest.fixture(autouse=True)
def copied(original, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # no push may leave
    root = shutil.copytree(original, tmp_path / "copy")
    for file in [*root.glob("*/run.yaml"), *root.glob("*/adapter_config.json")]:
        file.write_text(file.read_text().replace(str(original), str(root)))
    monkeypatch.chdir(root)


def flip_a_bit(file, at=0.5):
    data = bytearray(Path(file).read_bytes())
    data[int(len(data) * at)] ^= 1
    Path(file).write_bytes(data)


def change_a_weight():
    file = max(Path("base").glob("*.safetensors"))
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors[name := min(tensors)].view(-1)[5] += 1e-3
    save_file(tensors, file)
    return name


def change_the_config():
    file = Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))
    return "rms_norm_eps was 1e-06, and is now 0.5"


@pytest.mark.parametrize("change", [change_a_weight, change_the_config])
def test_a_changed_base_is_refused_by_every_command(capsys, change):
    named, before = change(), contents("stopped")
    for command in (
        "train stopped/run.yaml",
        "export finished --to out",
        "eval finished",
        "chat finished --prompt cat",
        "train --model finished --data rows.jsonl --output_dir more",
        "export finished/checkpoints/step-1 --to out",
    ):
        assert main(command.split()) == 2 and named in capsys.readouterr().err, command
    assert contents("stopped") == before


def zero_the_tail(file):
    Path(file).write_bytes(Path(file).read_bytes()[:-4000] + bytes(4000))


def test_a_damaged_result_is_found_by_every_command(capsys):
    assert main("export finished --to whole".split()) == 0
    zero_the_tail("finished/adapter_model.safetensors")
    zero_the_tail("whole/model.safetensors")
    commands = ["train finished/run.yaml", "eval finished", "export finished --push_to_hub --hub_model_id me/tuned"]
    for model in ("finished", "whole"):
        commands += [
            f"export {model} --to out",
            f"chat {model} --prompt cat",
            f"eval --model {model} --data held.jsonl",
        ]
        commands += [f"train --model {model} --data rows.jsonl --output_dir more"]
        commands += [f"train --model base --teacher_model {model} --data rows.jsonl --output_dir more"]
    for command in commands:
        capsys.readouterr()
        assert main(command.split()) == 2 and "does not match the checksum" in capsys.readouterr().err, command
    assert truetune.evaluate("finished/checkpoints/step-3") == truetune.evaluate(
        truetune.train("stopped/run.yaml").output_dir
    )


def test_an_edited_template_is_named_and_used(capsys):
    file = Path("finished/chat_template.jinja")
    file.write_text(f"stone{file.read_text()}")
    out = truetune.export("finished", to="out").path
    assert "chat_template.jinja has changed since it was saved" in capsys.readouterr().err
    assert (out / file.name).read_text() == file.read_text()
    file.write_bytes(file.read_bytes()[:-20] + bytes(20))
    with pytest.raises(truetune.InputError, match=r"chat_template\.jinja does not match the checksum"):
        truetune.export("finished", to="again")


def test_rows_that_cannot_be_read_again_do_not_cost_the_result(monkeypatch, capsys):
    def gone(examples):
        raise FileNotFoundError("the token file is gone")

    monkeypatch.setattr(saving.probe, "spread_over", gone)
    assert_same_bits(truetune.train("stopped/run.yaml").output_dir, "finished")
    assert "rows cannot be read again" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"new_tokens": [f"<{number}>" for number in range(70)]},
        {"trainable_parameters": ["layers.1"]},
        {"lora_r": 2, "use_dora": True, "modules_to_save": ["norm"]},
        {"lora_r": 2, "load_in_4bit": True},
        {"objective": "reward", "data": pair_rows(4)},
        {"from_scratch": True},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_the_last_checkpoint_as_a_model_is_the_result(settings):
    truetune.train(**{"model": "base", "data": "rows.jsonl", "output_dir": "run", "max_steps": 1} | QUICK | settings)
    model = Path(as_model("run/checkpoints/step-1"))
    names = json.loads(Path("run/truetune_checksums.json").read_text())
    for name in [*names["weights"], *names["others"]]:
        assert (model / name).read_bytes() == Path("run", name).read_bytes(), name


def test_a_base_may_move_and_be_sharded_anew(capsys):
    expected = truetune.evaluate("finished")
    make_model().save_pretrained("new")
    make_tokenizer().save_pretrained("new")
    shutil.rmtree("base")
    assert main("export finished --to out".split()) == 2 and "--model NEW" in capsys.readouterr().err
    assert main("export finished --model new --to out".split()) == 0
    assert truetune.evaluate(model="out", data="held.jsonl", precision="fp32") == pytest.approx(expected, rel=1e-5)
    assert main("export stopped/checkpoints/step-1 --model new --to early".split()) == 0
    for run in ("stopped", "finished"):
        assert main(f"train {run}/run.yaml --model new".split()) == 0
        assert truetune.evaluate(run) == expected
    assert_same_bits("stopped", "finished")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-0.tensors", flip_a_bit),
        ("tensors.json", Path.unlink),
        ("checksums.json", Path.unlink),
        ("progress.json", lambda file: file.write_text('{"format_version": 4}')),
        ("progress.json", lambda file: file.write_text(file.read_text().replace('best": 0', 'best": 1'))),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_an_earlier_one(capsys, name, damage):
    damage(Path("stopped/checkpoints/step-2", name))
    truetune.train("stopped/run.yaml")
    said = capsys.readouterr().err
    assert f"step-2 cannot be read: {name}" in said and "Resuming after step 1" in said
    assert_same_bits("stopped", "finished")


def test_with_no_whole_checkpoint_nothing_is_trained_on_or_exported():
    for file in Path("stopped").glob("checkpoints/*/*.tensors"):
        flip_a_bit(file)
    with pytest.raises(truetune.InputError, match=r"checksum.*No earlier one is whole.*remove"):
        truetune.train("stopped/run.yaml")
    with pytest.raises(truetune.InputError, match="checksum"):
        truetune.export("stopped/checkpoints/step-2", to="out")
    assert RunFolder("stopped").checkpoint_steps() == [1, 2]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"{}", b"[1]"])
def test_a_damaged_state_is_named_with_a_remedy_that_works(content):
    Path("stopped/state.json").write_bytes(content)
    with pytest.raises(truetune.InputError, match=r"state\.json is not a run's state.*Copy") as refusal:
        RunFolder("stopped").state()
    if not content:
        with pytest.raises(truetune.InputError, match=r"state\.json is not a run's state"):
            truetune.train("stopped/run.yaml")
        shutil.copy(str(refusal.value).partition("Copy ")[2].partition(" over it")[0], "stopped")
        assert_same_bits(truetune.train("stopped/run.yaml").output_dir, "finished")


@pytest.mark.parametrize("run", ["stopped", "finished"])
def test_metrics_that_are_cut_short_are_named(capsys, run):
    file = Path(run, "metrics.jsonl")
    file.write_text(file.read_text()[: file.read_text().index("\n") + 20])
    truetune.train(f"{run}/run.yaml")
    assert "metrics.jsonl is cut short" in (said := capsys.readouterr().err) and "from step 2" in said


@pytest.mark.parametrize(
    "settings", [{"learning_rate": 1e39}, {"learning_rate": 1e30}, {"learning_rate": 1e30, "save_steps": 1}], ids=str
)
def test_a_last_update_that_breaks_the_weights_fails_the_run(settings):
    with pytest.raises(truetune.RunError, match="not finite"):
        truetune.train(model="base", data="rows.jsonl", output_dir="run", max_steps=1, **QUICK | settings)
    folder = RunFolder("run")
    assert (
        folder.state().status == "failed" and not folder.checkpoints() and not list(folder.path.glob("*.safetensors"))
    )


class Killed(BaseException):
    pass


def as_a_kill_leaves_it(monkeypatch, owner, name, command, number=1):
    """Put the working folder back to what it was at that call, before any handler had tidied it."""

    def kill(*_):
        shutil.copytree(".", "../at-the-kill")
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        on_call(patch, owner, name, number, kill)
        command()
    for entry in list(Path().iterdir()):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree("../at-the-kill", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("owner", "name"), [(saving, "_move_into"), (worker, "write_report")])
def test_a_kill_during_the_last_save(monkeypatch, owner, name):
    as_a_kill_leaves_it(monkeypatch, owner, name, lambda: truetune.train("stopped/run.yaml"))
    truetune.train("stopped/run.yaml")
    assert_same_bits("stopped", "finished")
    assert RunFolder("stopped").samples() == RunFolder("finished").samples() != []
    assert {path.name for path in Path("stopped").iterdir()} == {path.name for path in Path("finished").iterdir()}
    assert "Sample" in Path("stopped/report.html").read_text()  # which the report of the stop had none of


@pytest.mark.parametrize("moment", ["writing", "writing into a folder", "moving into a folder"])
def test_a_kill_during_an_export(monkeypatch, moment):
    if "folder" in moment:
        Path("out").mkdir()
    place = (Path, "rename", 3) if "moving" in moment else (writer, "write_tokenizer", 1)
    as_a_kill_leaves_it(monkeypatch, *place[:2], lambda: truetune.export("finished", to="out"), place[2])
    assert list(Path().rglob(".partial-*"))
    assert "config.json" in truetune.export("finished", to="out").files and not list(Path().rglob(".partial-*"))


@pytest.mark.parametrize("limit", [None, 20_000])
def test_saving_never_lists_the_checkpoints_again(monkeypatch, limit):
    folder, listings = RunFolder("finished"), []
    monkeypatch.setattr(RunFolder, "checkpoint_steps", lambda _: listings.append(1) or list(range(1, 20_001)))
    engine = truetune.Trainer(model="base", lora_r=2, fast_paths=False).engine
    saves = CheckpointWriter(folder, engine.world)
    with saves:
        for step in (20_001, 20_002):
            saves.save(engine.state_blocks(), checkpoints.Progress(step), lambda: checkpoints.rotate(folder, limit, 1))
        saves.finish()
    assert len(listings) == 1 and folder.checkpoint(1).exists() and folder.checkpoint(2).exists() == (limit is None)


def test_eval_takes_a_run_or_a_checkpoint(capsys):
    logged = RunFolder("finished").metrics()[-1]
    for name in ("finished", "finished/checkpoints/step-3"):
        assert main(["eval", name]) == 0
        assert json.loads(capsys.readouterr().out)["eval_loss"] == pytest.approx(logged["eval_loss"], rel=1e-5)
    assert truetune.evaluate("finished", data="rows.jsonl")["eval_examples"] == 6


def test_a_max_length_past_the_positions_names_ways_that_work(capsys, tiny_gpt2):
    command = "inspect --data rows.jsonl --max_length 600 --model".split()
    assert main([*command, tiny_gpt2]) == 2 and capsys.readouterr().err.rstrip().endswith("--max_length 512 or less.")
    assert main([*command, "base"]) == 2
    flag, _, value = capsys.readouterr().err.strip().rpartition("sequences: ")[2].partition(" ")
    assert main([*command, "base", flag, value.strip("'")]) == 0


def test_an_adapter_keeps_its_runs_config_without_the_state():
    truetune.train("finished/run.yaml", model_config={"rms_norm_eps": 0.1}, output_dir="other", max_steps=1)
    Path("other/state.json").unlink()
    truetune.export("other", to="out")
    assert json.loads(Path("out/config.json").read_text())["rms_norm_eps"] == 0.1


def test_a_stopped_extension_is_not_taken_for_its_result(capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(truetune.Interrupted):
        on_call(patch, Engine, "update", 2, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        truetune.train("finished/run.yaml", max_steps=9)
    truetune.export("finished", to="out")
    assert "holds the result of step 3" in capsys.readouterr().err
    assert "| steps | 3 |" in Path("out/README.md").read_text().replace("`", "")


def test_an_extension_with_no_whole_checkpoint_leaves_the_run_finished():
    for file in Path("finished").glob("checkpoints/*/*.tensors"):
        flip_a_bit(file)
    with pytest.raises(truetune.InputError, match="checksum"):
        truetune.train("finished/run.yaml", max_steps=5)
    assert RunFolder("finished").state().status == "finished" and RunFolder("finished").config().training.max_steps == 3


def test_a_checkpoints_model_is_verified_and_follows_a_move(capsys):
    expected = truetune.evaluate("finished/checkpoints/step-2")
    flip_a_bit("finished/checkpoints/step-2/model/adapter_model.safetensors", 0.9)
    assert truetune.evaluate("finished/checkpoints/step-2") == expected
    assert "is written again" in capsys.readouterr().err
    truetune.train("finished/run.yaml", model=Path("base").rename("new"), data=Path("rows.jsonl").rename("moved.jsonl"))
    assert truetune.evaluate("finished/checkpoints/step-2") == expected
    write_jsonl("moved.jsonl", sft_rows(7))
    assert main("export finished/checkpoints/step-1 --to out".split()) == 0
    assert "Since the run began, the data's contents" in capsys.readouterr().err


def test_the_advice_for_a_continued_adapter_works():
    truetune.train(model="finished", data="rows.jsonl", lora_r=2, max_steps=1, output_dir="second", **QUICK)
    expected = truetune.evaluate("second")
    Path("base").rename("new")
    with pytest.raises(truetune.InputError, match="for every command") as refusal:
        truetune.evaluate("second")
    for command in str(refusal.value).partition("for every command: ")[2].split(", then "):
        assert main(command.replace("NEW", "new").split()[1:]) == 0
    assert truetune.evaluate("second") == expected


def test_the_reference_and_its_stored_log_probs_are_verified(capsys):
    settings = {"model": "base", "data": write_jsonl("pairs.jsonl", pair_rows(6)), "max_steps": 2, **QUICK}
    truetune.train(**settings, output_dir="dpo")
    shutil.copytree("dpo", "damaged")
    flip_a_bit("damaged/reference/values-000000.safetensors", 0.99)
    for run in ("dpo", "damaged"):
        truetune.train(f"{run}/run.yaml", max_steps=4)
    assert "values-000000.safetensors does not match its checksum" in capsys.readouterr().err
    shutil.copytree("base", "kept")
    expected, changed = truetune.evaluate("dpo"), change_a_weight()
    assert truetune.evaluate("damaged", ref_model="kept") == pytest.approx(expected, rel=1e-3)
    with pytest.raises(truetune.InputError, match=f"{changed}.*ref_model"):
        truetune.evaluate("dpo")


def test_a_shorter_run_in_a_default_folder_is_named(capsys):
    first, second = (truetune.train(model="base", data="rows.jsonl", max_steps=steps, **QUICK) for steps in (1, 2))
    assert first.output_dir != second.output_dir
    assert capsys.readouterr().err.count(f'add: output_dir="{first.output_dir}"') == 1


def test_sets_with_like_names_and_several_files_stay_apart():
    sets = {"a": ["held.jsonl", "rows.jsonl"], "a_": "held.jsonl"}
    found = truetune.evaluate(model="base", data="rows.jsonl", eval_data=sets, precision="fp32")
    assert [found[f"eval_{name}examples"] for name in ("a_", "a__", "")] == [8, 2, 10]
