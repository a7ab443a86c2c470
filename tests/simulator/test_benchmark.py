"""The GPU benchmark's command, so that it works the first time that there is a card."""

import contextlib
import io
import os
import sys

import pytest

from tests.simulator import build
from tests.simulator.cards import H100

# Each trial is a process of its own. It computes nothing: Triton's interpreter is too slow for a real vocabulary.
START_UP = """
import ctypes, select, sys
if "benchmarks.gpu_trainers" in sys.orig_argv:
    select.select([sys.stdin], [], [])  # a worker that gets no trial need not pay for its imports
    ctypes.CDLL({library!r})
    sys.path.insert(0, "")
    from tests.simulator import cards, device
    device.install()
    device.use(cards.H100, computes=sys.orig_argv[-1] == "model")
"""


def benchmark(folder, *arguments):
    from benchmarks import gpu

    (folder / "sitecustomize.py").write_text(START_UP.format(library=str(build.library())))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path[1:]])
    sys.argv = ["gpu", "tiny", "--results", str(folder / "results"), *arguments]
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = gpu.main()
    logs = "".join(log.read_text() for log in (folder / "results").glob("*.log"))
    assert status == 0, logs
    return said.getvalue()


@pytest.mark.on_request
def test_the_benchmark_runs_stops_and_goes_on(simulator, shared_data, tmp_path):
    def run(*arguments):
        return simulator.call(H100, benchmark, tmp_path, "--data", str(shared_data), *arguments)

    stopped = run("--peers", "--minutes", "0")
    assert "The time is up" in stopped and "| tiny | truetune |  | not run yet |" in stopped

    finished = run("--peers")
    assert H100.name in finished and "The time is up" not in finished
    (row,) = [line for line in finished.splitlines() if line.startswith("| tiny")]
    assert float(row.split("|")[4]) > 0

    with_a_peer = run("--peers", "trl", "--minutes", "0")
    assert row in with_a_peer and "| tiny | trl |  | not run yet |" in with_a_peer
