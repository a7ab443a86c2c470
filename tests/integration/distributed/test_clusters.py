"""Whole clusters on this machine, in a network of their own: two machines with an S3 server, and Ray."""

import sys
import tempfile

import pytest

import truetune
from tests.helpers import local_ray, two_machines
from tests.helpers.layout_runs import Runs, assert_same_run
from tests.helpers.namespaces import run_isolated
from truetune.results import TrainResult
from truetune.runs.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("clusters"))


@pytest.mark.on_request
@pytest.mark.parametrize(
    ("faults", "last_stage"),
    [
        ([("kill", "upload", False)], "commit"),
        ([("partition", "commit", True)], None),
        ([("kill", "write", False), ("kill", "commit", False), ("kill", "removal", False)], "removal"),
        ([("partition", "write", False), ("partition", "upload", False), ("partition", "removal", False)], "upload"),
    ],
    ids=["kill", "partition", "more-kills", "more-partitions"],
)
def test_two_machines_outlive_faults_at_the_stages_of_a_save(runs, tmp_path, faults, last_stage):
    """Each fault strikes the second machine. At `last_stage` the first is killed, and a third finishes the run."""
    pytest.importorskip("s3fs")
    length = {"max_steps": 20 + 15 * len(faults), "learning_rate": 3e-4, "eval_steps": 100}
    settings = runs.settings("llama", "sft", fsdp=True, save_steps=2, save_total_limit=2, **length)
    resumed_from = run_isolated(two_machines.train_through, tmp_path, settings, faults, last_stage)
    assert_same_run(TrainResult.read(RunFolder(tmp_path / "copy")), runs.alone("llama", "sft", **length))
    first, second, *fresh = (file.read_text() for file in sorted(tmp_path.glob("machine-*.log")))
    assert f"restart {len(faults)} of {len(faults)}" in first and "Traceback" not in first + second
    if last_stage is None:
        assert "goes from 2 to 1" in first and "goes from 1 to 2" in first
    else:
        assert "ended: This machine could not go on with the others at 10.77.0.1" in second
        assert f"Resuming after step {resumed_from}." in fresh[0]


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
