"""What an editor, `help` and a type checker know of the API."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import truetune
from truetune.config import FIELDS, editors, keywords

TAKE_SETTINGS = ["train", "evaluate", "generate", "inspect", "plan", "tokenize", "Trainer"]


def test_dir_lists_the_public_names():
    assert [name for name in dir(truetune) if not name.startswith("_")] == sorted(truetune.__all__)


@pytest.mark.parametrize("name", TAKE_SETTINGS)
def test_help_and_the_signature_name_every_setting(name):
    function = getattr(truetune, name)
    parameters = inspect.signature(function).parameters
    assert all(parameters[setting].kind is inspect.Parameter.KEYWORD_ONLY for setting in FIELDS)
    assert "lora_r: LoRA rank." in pydoc.render_doc(function)


def test_the_keywords_are_current():
    """`python -m truetune.config.manual` writes them."""
    assert Path(keywords.__file__).read_text(encoding="utf-8") == editors.keywords_module()


def test_mypy_rejects_a_misspelt_setting_and_no_right_one(tmp_path):
    right = [
        "import pathlib, truetune",
        'truetune.train("run.yaml", lr=1e-4, bf16=True, output_dir=pathlib.Path("a"), data=[{"text": "a"}]).loss',
        'truetune.train(model="m", lora_target_modules=["q_proj"], reward_funcs=["math", len], columns={"text": "t"})',
    ]
    wrong = [f"truetune.{name}(lerning_rate=1)" for name in TAKE_SETTINGS]
    wrong += ['truetune.train(objective="ppo")', 'truetune.train(lora_r="big")', "truetune.trian()"]
    program = tmp_path / "program.py"
    program.write_text("\n".join(right + wrong))
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]  # torch takes a minute
    command = [sys.executable, "-m", "mypy", *options, truetune.__file__, program]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    refused = {int(number) for number in re.findall(r"program\.py:(\d+): error", report)}
    assert refused == set(range(len(right) + 1, len(right + wrong) + 1)), report
