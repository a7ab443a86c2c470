"""Files that are read as a run goes, and change before it resumes."""

import json
import os

import numpy as np
import pytest

import truetune
from tests.helpers.datakit import prepared
from tests.helpers.tiny import save_model, write_jsonl
from truetune.data import stamps
from truetune.data.order import StepPlan
from truetune.data.pretraining import token_files
from truetune.data.pretraining.megatron import write_pair
from truetune.errors import InputError
from truetune.notices import recorded_notices
from truetune.training.sources import DatasetSteps


@pytest.fixture(params=["stream", "megatron"])
def source(request, tmp_path, tokenizer, monkeypatch):
    """A file, a place in it that no start-up check reads, and what opens it for a run."""
    if request.param == "stream":
        write_jsonl(file := tmp_path / "a.jsonl", [{"text": "aaaa"}] * 200)
        return file, -5, lambda: prepared(file, tokenizer, streaming=True, stream_buffer=8)[0].stream
    monkeypatch.setattr(token_files, "CHECKED_TOKENS", 0)
    write_pair(tmp_path / "a", [np.full(1 << 18, 97)], 384)

    def steps():
        data = prepared(tmp_path / "a.bin", tokenizer)[0]
        return DatasetSteps("train", data.train, StepPlan(1, 1), data.stamps)

    return tmp_path / "a.bin", 1 << 18, steps


def state_of(opened):
    return json.loads(json.dumps(opened.state(0) if isinstance(opened, DatasetSteps) else opened.state()))


def restore(opened, state):
    with recorded_notices() as notices:
        opened.restore(0, state) if isinstance(opened, DatasetSteps) else opened.restore(state)
    return [notice.code for notice in notices]


def overwrite(file, at):
    content = bytearray(file.read_bytes())
    content[at] += 1
    file.write_bytes(content)


def test_a_change_is_refused_and_a_new_time_alone_is_not(source):
    file, at, opened = source
    state, before = state_of(opened()), file.stat()
    os.utime(file, (1, 1))
    assert restore(opened(), state) == []
    overwrite(file, at)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=f"{file.name} have changed"):
        restore(opened(), state)


def test_a_file_too_large_for_a_checksum_is_named_when_its_time_changes(source, monkeypatch):
    monkeypatch.setattr(stamps, "CHECKSUMMED_BYTES", 0)
    file, at, opened = source
    os.utime(file, (1, 1))
    state = state_of(opened())
    assert restore(opened(), state) == []
    overwrite(file, at)
    assert restore(opened(), state) == ["data_touched"]


@pytest.mark.parametrize("streaming", [True, False])
def test_a_finished_run_is_not_taken_for_one_on_changed_files(tmp_path, streaming, monkeypatch):
    settings = {"model": save_model(tmp_path / "model"), "output_dir": tmp_path / "run", "fast_paths": False}
    settings |= {"max_length": 16, "batch_size": 1, "max_steps": 1, "save_steps": 0}
    if streaming:
        write_jsonl(file := tmp_path / "a.jsonl", [{"text": "aaaa"}] * 200)
        settings |= {"data": file, "streaming": True, "stream_buffer": 8}
    else:
        monkeypatch.setattr(token_files, "CHECKED_TOKENS", 0)
        write_pair(tmp_path / "a", [np.full(1 << 18, 97)], 384)
        settings["data"] = file = tmp_path / "a.bin"
    truetune.train(**settings)
    os.utime(file, (1, 1))
    truetune.train(**settings)
    state = (tmp_path / "run" / "state.json").read_bytes()
    overwrite(file, -5 if streaming else 1 << 18)
    for steps in (1, 2):
        with pytest.raises(InputError, match=f"{file.name} have changed"):
            truetune.train(**settings | {"max_steps": steps})
    assert (tmp_path / "run" / "state.json").read_bytes() == state
