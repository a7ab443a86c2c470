"""Runs and checkpoints as models, where they or their inputs are not as the run left them."""

import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import truetune
from tests.helpers.tiny import save_model, sft_rows, write_jsonl
from truetune.errors import InputError
from truetune.runs.opening import open_model

QUICK = {"max_steps": 1, "precision": "fp32", "fast_paths": False, "sample_max_new_tokens": 1}


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint-models")
    rows = write_jsonl(folder / "rows.jsonl", sft_rows(2))
    truetune.train(model=tiny_llama, data=rows, lora_r=2, system_prompt="be quick", output_dir=folder / "run", **QUICK)
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "run"))


def test_a_checkpoint_that_has_been_opened_before_still_refuses_another_base(run, tmp_path):
    checkpoint = run / "checkpoints/step-1"
    open_model(checkpoint)
    other = save_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="is not the base"):
        truetune.export(checkpoint, tmp_path / "out", model=other)


def test_a_run_opens_where_its_folder_cannot_be_written(run, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(FileLock, "acquire", refuse)
    assert open_model(run).prompting.system_prompt == "be quick"
    with pytest.raises(InputError, match=r"Permission denied.*Copy the run's folder"):
        open_model(run / "checkpoints/step-1")


def test_a_checkpoint_says_why_it_needs_the_data(run):
    settings = run / "run.yaml"
    settings.write_text(settings.read_text().replace("rows.jsonl", "moved.jsonl"))
    with pytest.raises(InputError, match=r"its run's data.*moved.jsonl does not exist"):
        open_model(run / "checkpoints/step-1")


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_result_that_has_lost_its_prompting_is_refused(run, name):
    (run / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        open_model(run)


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_a_template_that_is_cut_short_is_not_exported(run, tmp_path, format):
    template = run / "chat_template.jinja"
    template.write_text(template.read_text()[:-5])
    with pytest.raises(InputError, match="not valid Jinja"):
        truetune.export(run, tmp_path / "out", format)


def test_a_folder_in_place_of_the_settings_gets_a_remedy(run):
    with pytest.raises(InputError, match=r"is a folder.*model=.*run\.yaml"):
        truetune.inspect(run)
