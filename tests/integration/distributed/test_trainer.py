"""A Trainer in each layout, as under torchrun, beside one on a single process."""

import json
import os
import pickle
import pickletools
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import truetune
from tests.helpers.tiny import pair_rows
from tests.helpers.workers import on_workers
from tests.unit.training.test_trainer import token_rows, weighted

LAYOUTS = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "zero2": {"deepspeed": 2},
    "zero3": {"deepspeed": 3},
}


def program(model, folder, layout):
    trainer, rows = truetune.Trainer(model=model, precision="fp32", optim="sgd", **layout), token_rows(7)
    trainer.forward_backward(rows[:1], loss=weighted)  # some ranks have no example
    # Rows that differ between ranks are each rank's own.
    trainer.forward_backward(rows[1:][trainer.world.data_rank :: trainer.world.data_size], loss=weighted)
    lines = [trainer.optim_step(0.5)]
    trainer.save(folder / "first")
    trainer.forward_backward(pair_rows(3))
    lines.append(trainer.optim_step(0.5))
    trainer.save(folder / "second")
    return lines, [values.tolist() for values in trainer.log_probs(rows)]


@pytest.fixture(scope="module")
def alone(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, *program(tiny_llama, folder, {})


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_rank_gets_one_processs_results(name, alone, tiny_llama, tmp_path):
    layout, (folder, lines, log_probs) = LAYOUTS[name], alone
    if stage := layout.get("deepspeed"):
        (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        layout = {"deepspeed": str(tmp_path / "zero.json")}
    for outcome in on_workers(2, program, tiny_llama, tmp_path, layout):
        assert isinstance(outcome, tuple), outcome
        assert outcome[0] == [pytest.approx(line, rel=2e-4, abs=1e-5) for line in lines]
        assert outcome[1] == [pytest.approx(row, abs=1e-4) for row in log_probs]
    for save in ("first", "second"):
        found, expected = (load_file(root / save / "model.safetensors") for root in (tmp_path, folder))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_started_workers_get_the_loss_and_callbacks_run_here(tiny_llama, tmp_path):
    seen, scale = [], 2.0
    settings = {"model": tiny_llama, "data": token_rows(8), "batch_size": 2, "precision": "fp32", "device": "cpu"}
    settings |= {"loss": lambda log_probs, _: -scale * log_probs.sum()}
    callbacks = [lambda line: seen.append((os.getpid(), line["loss"])), lambda line: line["step"] == 2]
    for count in (1, 2):
        assert truetune.train(**settings, callbacks=callbacks, nproc=count, output_dir=tmp_path / str(count)).steps == 2
    assert {pid for pid, _ in seen} == {os.getpid()}
    assert [loss for _, loss in seen[2:]] == pytest.approx([loss for _, loss in seen[:2]], rel=1e-4)
    # The loss reached the workers as a pickle, and none may be left where a later command could load it.
    files = [file for file in (tmp_path / "2").rglob("*") if file.is_file()]
    assert any("checkpoints" in file.parts for file in files)
    assert [file for file in files if is_pickle(file)] == []
    torch.save({"planted": 1}, tmp_path / "planted.pt")
    (tmp_path / "planted").write_bytes(pickle.dumps({"planted": 1}))
    assert is_pickle(tmp_path / "planted.pt") and is_pickle(tmp_path / "planted")


def is_pickle(file):
    """torch.save puts its pickle in a zip file."""
    if zipfile.is_zipfile(file):
        return True
    try:
        operations = [operation.name for operation, _, _ in pickletools.genops(file.read_bytes())]
    except ValueError:
        return False
    return operations[0] == "PROTO"


def _go_on_from_a_state(model):
    """Each rank keeps its own state. Returns the steps after it, unbroken and in a new Trainer."""
    settings = {"model": model, "precision": "fp32", "device": "cpu", "fsdp": True, "learning_rate": 1e-2}
    unbroken, resumed = truetune.Trainer(**settings), truetune.Trainer(**settings)

    def two_steps(trainer):
        return [(trainer.forward_backward(token_rows(4)), trainer.optim_step())[1] for _ in range(2)]

    two_steps(unbroken)
    state = unbroken.state_dict()
    resumed.load_state_dict(state)
    with pytest.raises(truetune.InputError, match="its rank is 0, and not 1"):
        resumed.load_state_dict(resumed.world.gather(state)[0])
    return two_steps(unbroken), two_steps(resumed)


def test_sharded_ranks_go_on_from_their_own_states(tiny_llama):
    for unbroken, resumed in on_workers(2, _go_on_from_a_state, tiny_llama):
        assert resumed == unbroken
