"""Nothing that the page or its API is given reaches outside the page's folders."""

import json
import os
import shutil
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import truetune
from tests.helpers.tiny import sft_rows
from truetune.config import Source, build_config
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.run_config import ALIASES, FIELDS
from truetune.errors import InputError
from truetune.model.files import ModelFiles
from truetune.runs.results import lasting_base
from truetune.web import form, uploads
from truetune.web.confine import TREATMENT, confine, holds_text, job_environment
from truetune.web.folders import Folders

TEXT_SETTINGS = [*TREATMENT["path"], *TREATMENT["sources"], *TREATMENT["part of a path"]]


def write(path, content="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A workspace, a folder that may be read, and one whose name only starts as the workspace's does."""
    for name in ("work/model/config.json", "work/rows.jsonl", "library/rows.jsonl", "work-other/secret.jsonl"):
        write(tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path / "work-other"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, revision: tmp_path / "hub" / name / file)
    return Folders(tmp_path / "work", [tmp_path / "library"])


@pytest.fixture
def outside(folders):
    return folders.workspace.with_name("work-other")


def confined(folders, **settings):
    names = {ALIASES.get(name, name) for name in settings}
    usual = {name: value for name, value in {"model": "model", "data": "rows.jsonl"}.items() if name not in names}
    config = confine(build_config(**usual | settings), folders)
    return SimpleNamespace(**{name: config.value(name) for name in FIELDS})


def refused(folders, match="outside the folders", **settings):
    with pytest.raises(InputError, match=match):
        confined(folders, **settings)


def test_every_setting_that_can_hold_text_is_classified(folders, monkeypatch):
    """A new one goes in `TREATMENT`, once it is known whether it names a file, code or an address."""
    listed = [name for names in TREATMENT.values() for name in names]
    assert sorted(listed) == sorted(name for name, field in FIELDS.items() if holds_text(field.type))
    assert set(CODE_SETTINGS) <= {*TREATMENT["refused"], "reward_funcs"}
    assert set(TREATMENT["refused"]) <= set(form.NOT_OFFERED)
    confined_keys, plain_keys = {"path", "config", "split", "revision"}, {"weight", "name", "columns", "max_samples"}
    assert {key.name for key in fields(Source) if key.repr} == confined_keys | plain_keys | {
        "prompt_format",
        "system_prompt",
        "drop_system_message",
    }
    monkeypatch.setitem(TREATMENT, "never opened or run", ())
    refused(folders, "system_prompt cannot be set from the page", system_prompt="a")


def test_prompts_and_hub_patterns_are_not_taken_for_paths(folders):
    prompt, pattern = "/no_think " + "long " * 100, "hf://datasets/owner/set/data/*.parquet"
    settings = confined(folders, system_prompt=prompt, data=pattern)
    assert (settings.system_prompt, settings.data[0].path) == (prompt, pattern)
    refused(folders, data="hf://../../work-other/secret.jsonl")
    refused(folders, "cannot hold `..`", data="hf://datasets/../*")


def test_named_evaluation_sets_are_confined(folders, outside):
    for entry in (str(outside / "secret.jsonl"), {"path": str(outside / "secret.jsonl")}):
        refused(folders, eval_data={"near": "rows.jsonl", "far": entry})


def test_paths_inside_become_absolute_and_hub_ids_stay(folders):
    library = folders.roots[1]
    data = ["rows.jsonl", str(library / "*.jsonl"), "owner/set", {"path": "../library", "weight": 2}]
    settings = confined(folders, data=data, tokenizer="owner/name", chat_template="chatml")
    expected = [folders.workspace / "rows.jsonl", library / "*.jsonl", "owner/set", library]
    assert [source.path for source in settings.data] == list(map(str, expected))
    assert settings.model == str(folders.workspace / "model")
    assert (settings.tokenizer, settings.chat_template) == ("owner/name", "chatml")
    assert Path(settings.output_dir).parent == folders.runs


@pytest.mark.parametrize("key", TEXT_SETTINGS + [alias for alias, name in ALIASES.items() if name in TEXT_SETTINGS])
def test_no_spelling_of_any_text_setting_leads_outside(folders, outside, key):
    (folders.workspace / "link").symlink_to(outside)
    paths = outside / "secret.jsonl", outside / "absent", "../work-other", "~/secret.jsonl", "link/secret.jsonl"
    for path in (*paths, "model/../../work-other"):
        refused(folders, **{key: str(path)})


@pytest.mark.parametrize("key", ["data", "eval_data"])
def test_every_form_of_a_source_is_confined(folders, outside, key):
    secret = str(outside / "secret.jsonl")
    (folders.workspace / "link").symlink_to(outside)
    for value in (
        ["rows.jsonl", secret],
        {"path": secret},
        [{"path": {"path": secret}, "weight": 1}],
        json.dumps([{"path": secret}]),
        [0.5, "rows.jsonl", 0.5, secret],
        {"path": "owner/set", "revision": "../../x"},
        str(outside / "*.jsonl"),
        str(outside.parent / "*" / "secret.jsonl"),
        "*/secret.jsonl",
        "l[i]nk",
    ):
        refused(folders, **{key: value})
    refused(folders, "cannot hold `..`", **{key: "*/../secret.jsonl"})
    refused(folders, "not rows", **{key: [{"text": "a"}]})


def test_the_page_takes_built_in_rewards_and_no_code_or_server(folders):
    built_in = ["math", "regex:^a,b$"]
    assert [code.name for code in confined(folders, reward_funcs=built_in).reward_funcs] == built_in
    for entry in ("mine.py:score", "os:system", "owner/reward-model", "math,os:system", '["os:system"]', len):
        refused(folders, "built-in rewards only", reward_funcs=entry)
    others = {"tools": "mine.py:add", "environment_factory": "mine.py:Game", "vllm_server_base_url": "http://a.invalid"}
    for name, value in others.items():
        refused(folders, f"{name} cannot be set from the page", reward_funcs="math", **{name: value})


def test_a_pattern_does_not_reveal_names_outside(folders, outside):
    (folders.workspace / "link").symlink_to(outside)
    with pytest.raises(InputError) as refusal:
        confined(folders, data="*/*.jsonl")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("link", "settings"),
    [
        ("set/deep/rows.jsonl", {"data": "set"}),
        ("corpus.bin", {"data": "corpus"}),
        ("corpus.bin", {"data": "corpus.idx"}),
        ("corpus.bin", {"data": "corp*.idx"}),
        ("corpus.bin", {"data": "c*s"}),
        ("model/model.safetensors", {}),
        ("words/merges.txt", {"tokenizer": "words/vocab.json"}),
        ("runs/old/metrics.jsonl", {"output_dir": "runs/old"}),
    ],
)
def test_files_that_are_read_along_with_the_named_one_are_confined(folders, outside, link, settings):
    for name in ("corpus.idx", "words/vocab.json", link):
        write(folders.workspace / name)
    confined(folders, **settings)
    (folders.workspace / link).unlink()
    (folders.workspace / link).symlink_to(outside / "secret.jsonl")
    refused(folders, **settings)


@pytest.mark.parametrize(
    ("file", "content", "key"),
    [
        ("state.json", {"_data_files": [{"filename": "PATH"}]}, "data"),
        ("dataset_dict.json", {"splits": ["PATH"]}, "data"),
        ("model.safetensors.index.json", {"weight_map": {"lm_head.weight": "PATH"}}, "model"),
        ("tokenizer_config.json", {"tokenizer_file": "PATH"}, "tokenizer"),
        ("tokenizer_config.json", {"init_inputs": ["PATH"]}, "tokenizer"),
        ("adapter_config.json", {"base_model_name_or_path": "PATH"}, "model"),
        ("adapter_config.json", {"base_model_name_or_path": "PATH"}, "ref_model"),
        ("adapter_config.json", {"base_model_name_or_path": "PATH"}, "teacher_model"),
    ],
)
def test_files_that_a_folder_names_are_confined(folders, outside, file, content, key):
    write(folders.workspace / "thing" / file, json.dumps(content).replace("PATH", str(outside / "secret.jsonl")))
    refused(folders, **{key: "thing"})


def test_tokens_are_not_taken_for_paths_and_what_cannot_be_checked_is_refused(folders):
    tokens = ["/", "..", "", "\0", "x" * 5000]
    config = write(folders.workspace / "model/tokenizer_config.json", {"extra_special_tokens": tokens})
    assert confined(folders).model == str(config.parent)
    os.truncate(config, 65 << 20)
    refused(folders, "too large")


def test_a_hub_adapter_and_a_chain_of_adapters_are_followed(folders, outside, tmp_path):
    write(tmp_path / "hub/owner/adapter/adapter_config.json", {"base_model_name_or_path": str(outside)})
    write(folders.workspace / "first/adapter_config.json", {"base_model_name_or_path": "owner/adapter"})
    write(folders.workspace / "loop/adapter_config.json", {"base_model_name_or_path": "loop"})
    refused(folders, model="owner/adapter")
    refused(folders, model="first")
    refused(folders, "circle", model="loop")


def test_only_the_workspace_is_written(folders, outside):
    refused(folders, "writes only in its workspace", output_dir=str(folders.roots[1] / "run"))
    refused(folders, "not the workspace itself", output_dir=".")
    config = {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": str(outside)}}}
    refused(folders, deepspeed=str(write(folders.workspace / "zero.json", config)))
    folders.runs.symlink_to(outside)
    refused(folders)


def test_a_tracker_s_links_do_not_shut_out_its_run(folders, outside):
    (write(folders.workspace / "model/wandb/logs/a.log").parent / "core.txt").symlink_to(outside / "secret.jsonl")
    assert confined(folders, output_dir="model").model == str(folders.workspace / "model")
    refused(folders, data="model")


def test_hidden_files_are_left_alone(folders):
    write(folders.workspace / ".ssh" / "key.txt")
    for data in (".ssh/key.txt", ".s*/*", ".ssh"):
        refused(folders, "hidden", data=data)
    refused(folders, "hidden", output_dir=".truetune-ui/jobs")


def test_no_code_can_be_brought_in(folders):
    for key in ("trust_remote_code", "Trust-Remote-Code"):
        refused(folders, "cannot be turned on", **{key: "yes"})
    for config in ({"_attn_implementation": "owner/kernel"}, {"auto_map": {"AutoConfig": "owner/x--a.B"}}):
        refused(folders, "cannot be set", model_config=config)
    assert confined(folders, model_config={"hidden_act": "gelu", "rope_theta": 1e4}).model_config["rope_theta"] == 1e4
    assert not form.to_config({"model": "m", "data": "d", "trust_remote_code": True}).model.trust_remote_code


@pytest.mark.parametrize("name", ["a\0b", "x" * 5000, "https://example.invalid/model"], ids=["nul", "long", "url"])
def test_a_name_that_is_no_path_is_bad_input(folders, name):
    refused(folders, "model: ", model=name)


def test_an_upload_never_replaces_other_content(folders, outside):
    def upload(content):
        return uploads.keep_upload(folders, str(write(folders.private / "incoming/1/my rows.jsonl", content)))

    first, second = upload("one"), upload("two")
    assert first == upload("one") == f"uploads{os.sep}my rows.jsonl"
    assert [(folders.workspace / name).read_text() for name in (first, second)] == ["one", "two"]
    with pytest.raises(InputError, match="not uploaded"):
        uploads.keep_upload(folders, str(outside / "secret.jsonl"))


def test_a_run_as_the_model_brings_nothing_past_the_checks(folders, outside):
    def run(name, **settings):
        for file in ("state.json", "config.json", "checkpoints/step-1/progress.json"):
            write(folders.workspace / name / file)
        write(folders.workspace / name / "run.yaml", settings)
        return name

    def checkpoint(name, **settings):
        return f"{run(name, **{'model': 'owner/name'} | settings)}/checkpoints/step-1"

    assert confined(folders, model=checkpoint("plain")).model.endswith("plain/checkpoints/step-1")
    for setting in ("model", "tokenizer", "chat_template", "data"):
        refused(folders, model=checkpoint(f"far-{setting}", **{setting: str(outside / "secret.jsonl")}))
    refused(folders, "circle", model=checkpoint("round", model=str(folders.workspace / "round/checkpoints/step-1")))
    refused(folders, "model_config", model=run("coded", model_config={"_attn_implementation": "owner/kernel"}))
    refused(folders, model=run("far", model=str(outside)), num_train_epochs=0)


def test_training_on_a_run_that_may_only_be_read_leaves_it_as_it_is(folders, tiny_llama, monkeypatch):
    quick = {"data": sft_rows(2), "max_steps": 1, "fast_paths": False, "save_steps": 0, "sample_max_new_tokens": 1}
    library = folders.roots[1]
    truetune.train(model=tiny_llama, output_dir=library / "full", **quick)
    own = shutil.copytree(library / "full", folders.runs / "full")
    before = sorted(library.rglob("*"))

    for name, value in job_environment(folders).items():
        monkeypatch.setenv(name, value)
    assert lasting_base(ModelFiles(base=str(library / "full")), None) == str(library / "full")
    assert sorted(library.rglob("*")) == before
    assert lasting_base(ModelFiles(base=str(own)), None) == str(own / "results/step-1")
