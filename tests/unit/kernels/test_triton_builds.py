"""Each Triton kernel compiles for Turing, Ampere and Hopper. That needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
KERNELS = "norm_forward norm_backward rotate activate softmax dequantize"
KERNELS += " grouped_product grouped_weight_gradient"
SHARED_MEMORY = {75: 64 << 10, 80: 99 << 10, 90: 227 << 10}  # for 80, that of the smaller cards, sm_86 and sm_89


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """In a process of its own, since this one interprets."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.helpers.triton_builds"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_each_kernel_compiles_once_for_any_number_of_tokens_and_fits(capability, builds):
    found = builds[str(capability)]
    assert not found["failures"] and not found["rebuilt"]
    assert {name for name, _, size in found["builds"] if size} == set(KERNELS.split())
    assert max(shared for _, shared, _ in found["builds"]) <= SHARED_MEMORY[capability]
