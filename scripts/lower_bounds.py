"""Run the quick tests with every dependency at its lower bound in pyproject.toml: `python scripts/lower_bounds.py`.

It makes `.venv-lowest`, which takes some gigabytes where torch comes with CUDA. Arguments go to pytest, in place of
the quick tests.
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


def lowest(requirement: str) -> str:
    """`torch>=2.11,<3` becomes `torch==2.11`, which is 2.11.0."""
    return re.sub(r">=([\w.]+)[^;]*", r"==\1", requirement)


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *(each for name in extras.keys() - NOT_INSTALLED for each in extras[name])]
    tools = [each for each in extras["dev"] if re.split(r"[<>=;]", each)[0] in TOOLS]
    return sorted({lowest(each) for each in declared if not each.startswith("truetune")}) + tools


def main() -> int:
    folder = ROOT / ".venv-lowest"
    if not (python := folder / "bin" / "python").exists():
        venv.create(folder, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "--no-binary", "deepspeed"]
    if status := subprocess.call([*install, *requirements(), "--editable", ROOT]):
        return status
    return subprocess.call(
        [python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile", *(sys.argv[1:] or QUICK)], cwd=ROOT
    )


if __name__ == "__main__":
    sys.exit(main())
