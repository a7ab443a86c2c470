"""The package as users get it: installed outside the checkout, from a wheel or a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.tiny import sft_rows, step_lines, write_jsonl

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation")


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=folder)
    return folder


def test_a_git_url_installs_every_file(checkout, tmp_path):
    pip("install", "--no-compile", "--target", tmp_path, f"git+{checkout.as_uri()}")
    assert files_in(tmp_path / "truetune") == files_in(checkout / "src/truetune")
    assert (tmp_path / "bin/truetune").is_file()


def test_an_installed_wheel_trains(checkout, tiny_llama, tmp_path):
    pip("wheel", "--wheel-dir", tmp_path, checkout)
    site = tmp_path / "site"
    pip("install", "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    assert files_in(site / "truetune") == files_in(checkout / "src/truetune")

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import truetune; print(truetune.__file__)", **options).stdout
    data = write_jsonl(tmp_path / "rows.jsonl", sft_rows(4))
    flags = ["--model", tiny_llama, "--data", data, "--lora_r", 2, "--output_dir", "run"]
    done = run(site / "bin/truetune", "train", *flags, **options)
    assert len(step_lines(tmp_path / "run")) == 1
    own_lines = ("  ", "step ", "note: ", "No rows were held out")
    assert [line for line in done.stderr.splitlines() if not line.startswith(own_lines)] == []  # no library noise
