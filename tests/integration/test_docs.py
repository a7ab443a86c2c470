"""The tutorial's commands run, on a tiny model, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import truetune
from truetune.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_tutorial_runs(tiny_llama, tmp_path, monkeypatch):
    text = (ROOT / "docs/tutorial.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_llama)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for command in block.replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(command)
            assert (program, main(arguments)) == ("truetune", 0), command
    made = {path.parent.name for path in tmp_path.glob("runs/*/*.safetensors")}
    assert made == {"pirate", "polite-pirate", "merged"}


def test_the_tutorials_notebook_runs(tiny_llama, tmp_path):
    text = (ROOT / "examples/tutorial.ipynb").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_llama)
    for rows in ROOT.glob("examples/pirate*.jsonl"):
        (tmp_path / rows.name).symlink_to(rows)
    notebook = nbformat.reads(text, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    made = {path.parent.name for path in tmp_path.glob("runs/*/*.safetensors")}
    assert made == {"pirate", "merged"}
    assert "'interval'" in str([cell.get("outputs") for cell in notebook.cells])


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: truetune\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(truetune.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
