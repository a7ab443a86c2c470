"""The tutorial's commands run, on a tiny model, and the manual's links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from truetune.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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
    assert made == {"pirate", "polite-pirate", "merged", "python"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
