"""Run the quick tests with every dependency at its lower bound in pyproject.toml: `python scripts/lower_bounds.py`.

It makes `.venv-lowest`, which takes some gigabytes where torch comes with CUDA. Arguments go to pytest, in place of
the quick tests. The image tests follow, at the higher bound that the vision extra has for transformers.
"""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("pytest", "pytest-xdist", "hypothesis", "trl", "datasets", "openai")  # at any version that fits
NOT_INSTALLED = ("all", "dev", "hybrids")  # the last one runs on a GPU only
QUICK = ["tests/unit", "tests/integration/test_released.py", "tests/integration/distributed/test_trainer.py"]
IMAGES = ["tests/unit/data/images", "tests/unit/model/test_vision.py", "tests/unit/inference/test_images.py"]


def lowest(requirement: str) -> str:
    """`torch>=2.11,<3` becomes `torch==2.11`, which is 2.11.0."""
    return re.sub(r">=([\w.]+)[^;]*", r"==\1", requirement)


def requirements() -> tuple[list[str], list[str]]:
    """All that are declared, and apart from them, an extra's higher bounds on what truetune itself needs."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras, own = project["optional-dependencies"], set(map(name_of, project["dependencies"]))
    optional = {
        each for name in extras.keys() - NOT_INSTALLED for each in extras[name] if not each.startswith("truetune")
    }
    raised = {each for each in optional if name_of(each) in own}
    tools = [each for each in extras["dev"] if name_of(each) in TOOLS]
    return sorted(map(lowest, {*project["dependencies"], *optional - raised})) + tools, sorted(map(lowest, raised))


def name_of(requirement: str) -> str:
    return re.split(r"[<>=;]", requirement)[0]


def main() -> int:
    folder = ROOT / ".venv-lowest"
    if not (python := folder / "bin" / "python").exists():
        venv.create(folder, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "--no-binary", "deepspeed"]
    test = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile"]
    first, raised = requirements()
    commands = (
        [*install, *first, "--editable", ROOT],
        [*test, *(sys.argv[1:] or QUICK)],
        [*install, *raised],
        test + IMAGES,
    )
    return next(filter(None, (subprocess.call(command, cwd=ROOT) for command in commands)), 0)


if __name__ == "__main__":
    sys.exit(main())
