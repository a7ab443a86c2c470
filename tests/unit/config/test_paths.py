from pathlib import Path

import pytest

from truetune import InputError, urls
from truetune.cli.main import main
from truetune.config import build_config
from truetune.files import cache_dir

SETTINGS = "model ref_model teacher_model tokenizer chat_template deepspeed data eval_data reward_funcs".split()
SETTINGS += ["output_dir", "output_file", "output_prefix"]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    "url",
    ["s4://runs/one", Path("https://runs.invalid/one"), "simplecache::S3://a/*.py:f", "s3://a/../b", "file://a/b"],
)
def test_no_setting_takes_another_url_for_a_path(name, url):
    with pytest.raises(InputError, match=f"{name}: .* is a URL") as refused:
        build_config(**{name: url})
    assert refused.value.settings == (name,)


@pytest.mark.parametrize("name", ["output_file", "output_prefix", "reward_funcs"])
def test_some_settings_take_no_url(name):
    with pytest.raises(InputError, match=f"{name}: .* is a URL, not a path"):
        build_config(**{name: "s3://runs/one.py"})


@pytest.mark.parametrize("url", ["s3://runs/one", "gs://runs/a b/*.json", "file:///a/b", "abfs://runs@account/one"])
def test_a_url_and_its_local_copy_stand_for_each_other(url):
    local = urls.as_local(url)
    assert Path(local).is_relative_to(cache_dir()) and urls.as_local(Path(url)) == local
    assert urls.as_url(local) == url and urls.with_urls(f"See {local}.") == f"See {url}."


def test_what_only_looks_like_a_url_is_taken():
    build_config(
        output_dir="C:/runs/one",
        model="runs/12:30/a",
        data=["hf://datasets/a/b/*.json", "./s3:/a"],
        chat_template="user:/{{ messages }}",
        reward_funcs="regex:/a/",
    )


def test_a_urls_secrets_are_not_repeated():
    with pytest.raises(InputError, match=r"data: s3://bucket/a\.json is a URL"):
        build_config(data="s3://key:secret@bucket/a.json?signature=secret")


@pytest.mark.parametrize(
    "command",
    [
        "train --model m --data d --output_dir s4://a/b",
        "train s4://a/run.yaml",
        "eval s4://a/b",
        "chat s4://a/b",
        "serve s4://a/b",
        "export s4://a/b --to out",
        "export run --to s4://a/b",
        "ui --workspace s3://a/b",
    ],
)
def test_no_command_takes_another_url_for_a_path(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert "is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
