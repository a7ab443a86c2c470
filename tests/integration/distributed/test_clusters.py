"""Whole clusters on this machine, in a network of their own: two machines with an S3 server, and Ray."""

import re
import sys
import tempfile

import pytest

import truetune
from tests.helpers import local_ray, two_machines
from tests.helpers.layout_runs import Runs, assert_same_run
from tests.helpers.namespaces import run_isolated
from truetune.results import TrainResult
from truetune.runs.folder import RunFolder

pytestmark = pytest.mark.whole_answers  # as in the processes that it starts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("clusters"))


def on_two_machines(runs, folder, steps, scenario, *arguments):
    """Check that the run ends as one on a single process does. Returns the scenario's result and the machines' logs."""
    pytest.importorskip("s3fs")
    length = {"max_steps": steps, "learning_rate": 3e-4, "eval_steps": 100}
    settings = runs.settings("llama", "sft", fsdp=True, save_steps=1, save_total_limit=1, **length)
    result = run_isolated(scenario, folder, settings, *arguments)
    assert_same_run(TrainResult.read(RunFolder(folder / "copy")), runs.alone("llama", "sft", **length))
    logs = [file.read_text() for file in sorted(folder.glob("machine-*.log"))]
    assert not [log for log in logs if "Traceback" in log or "set aside" in log]
    return result, logs


@pytest.mark.on_request
@pytest.mark.parametrize("lost", ["first", "second"])
@pytest.mark.parametrize("fault", ["kill", "cut_off"])
def test_two_machines_outlive_a_fault_at_each_stage_of_a_save(runs, tmp_path, fault, lost):
    _, (first, second) = on_two_machines(runs, tmp_path, 28, two_machines.lose_a_machine, fault, lost)
    said = second if lost == "first" else first
    assert "restart 2 of 2" in said and "goes from 2 to 1" in said and said.endswith("trained 28\n")


@pytest.mark.on_request
@pytest.mark.parametrize("full", ["first", "second"])
def test_a_run_resumes_after_a_full_disk_at_each_stage_of_a_save(runs, tmp_path, full):
    last, (first, second, *fresh) = on_two_machines(runs, tmp_path, 20, two_machines.fill_a_disk, full)
    for log in (first, second):
        assert len(re.findall("ended: .*No space left.* No restart is tried", log)) == 2
    assert f"Resuming after step {last}." in [first, *fresh][-1]
    if full == "first":
        assert "ended: This machine could not go on with the others at 10.77.0.1" in second


@pytest.mark.on_request
def test_a_run_on_ray_outlives_a_node_and_saves_when_it_is_stopped(runs, tmp_path):
    pytest.importorskip("ray.train")
    settings = runs.settings("llama", "sft", max_steps=8, save_steps=1, launcher="ray", max_restarts=1)
    refused = settings | {"seed": 1}
    with tempfile.TemporaryDirectory() as scratch:
        environment = local_ray.environment(tmp_path, scratch)
        seen = run_isolated(local_ray.train_on_two_nodes, tmp_path, settings, refused, environment=environment)
    assert seen["device"].endswith("data parallel 2") and seen["steps"][:2] == [1, 2] and 1 not in seen["steps"][2:]
    assert any("on 1 of 2 workers" in text for text in seen["notices"])
    assert seen["stop"].startswith("Stopped after step") and "holds another run" in seen["refusal"]
    assert_same_run(truetune.train(**settings | {"launcher": "local"}), runs.alone("llama", "sft", max_steps=8))


def test_a_missing_ray_names_its_extra(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.train", None)
    with pytest.raises(truetune.InputError, match=r"truetune\[ray\]"):
        truetune.train(**runs.settings("llama", "sft", launcher="ray"))
