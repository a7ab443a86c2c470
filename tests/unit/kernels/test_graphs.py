"""Training under CUDA graphs, with stand-ins for the capture and for the attention kernel."""

import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import truetune
from tests.helpers import graph_stand_in
from tests.helpers.kernel_cases import SHORT_RUN, assert_same_training, forest
from tests.helpers.notices import said_notices
from tests.helpers.tiny import pair_rows, save_model, sft_rows
from truetune.kernels import cpu
from truetune.kernels.cuda import attention, capture, graphs

RUN = SHORT_RUN | {"precision": "fp32", "device": "cpu", "lora_r": 4, "data": sft_rows(24)}


@pytest.fixture
def captured(monkeypatch):
    """The shapes that have been captured, and the number of replays."""
    seen, kernel = {"shapes": [], "replays": 0}, graph_stand_in.varlen_on_the_device
    monkeypatch.setattr(attention, "varlen_attention", partial(attention.varlen_attention, kernel=kernel))
    monkeypatch.setattr(cpu, "fast_paths", lambda _: [attention.fast_path("attention", packed=True)])
    monkeypatch.setattr(capture, "capture", graph_stand_in.capture)
    monkeypatch.setattr(capture, "new_pool", object)
    monkeypatch.setattr(graphs, "_TOKEN_STEP", 32)
    start, replay = graphs._Graph.__init__, graphs._Graph.__call__
    monkeypatch.setattr(graphs._Graph, "__init__", lambda *a: seen["shapes"].append(a[2]) or start(*a))
    monkeypatch.setattr(graphs._Graph, "__call__", lambda *a: seen.update(replays=seen["replays"] + 1) or replay(*a))
    return seen


@given(st.integers(0, 1000))
def test_filler_changes_what_no_real_token_sees(seed):
    segments = forest(seed).segments
    shape = graphs.shape_of(segments)
    padded = graphs.filled(segments, shape)
    assert (padded.query_starts[-1], len(padded.key_index), len(padded)) == shape and padded.key_starts[
        -1
    ] == shape.keys
    assert all((padded.keys(at) == segments.keys(at)).all() for at in range(len(segments)))
    assert padded.query_starts[len(segments)] < shape.tokens and padded.shares_keys == segments.shares_keys


@pytest.mark.parametrize(
    ("family", "sizes", "more"),
    [
        ("llama", {}, {}),
        ("mistral", {"sliding_window": 6}, {"data": pair_rows(24), "gradient_checkpointing": True}),
        ("gpt2", {}, {"data": pair_rows(24), "objective": "reward"}),
    ],
    ids=["sft", "dpo-checkpointed", "reward"],
)
def test_replays_give_the_plain_curve_and_weights(captured, tmp_path, capsys, family, sizes, more):
    settings = RUN | more | {"model": save_model(tmp_path / "model", family, **sizes)}
    assert_same_training(tmp_path, settings, {"cuda_graphs": True}, {})
    assert "without CUDA graphs" not in capsys.readouterr().err
    assert len(set(captured["shapes"])) > 1 and captured["replays"] > 2 * len(captured["shapes"])


def test_a_graph_that_holds_an_input_fixed_is_dropped(captured, tiny_llama, tmp_path, monkeypatch, capsys):
    replay = graphs._Graph.__call__

    def with_stale_positions(graph, segments, inputs):
        return replay(graph, segments, inputs | {"position_ids": inputs["position_ids"] * 0})

    monkeypatch.setattr(graphs._Graph, "__call__", with_stale_positions)
    assert_same_training(tmp_path, RUN | {"model": tiny_llama}, {"cuda_graphs": True}, {})
    assert "a replay differs from the plain pass" in capsys.readouterr().err and captured["replays"] == 1


@pytest.mark.parametrize("failure", [capture.Uncapturable, torch.OutOfMemoryError])
def test_a_failed_capture_frees_its_memory_before_the_plain_pass(captured, tiny_llama, monkeypatch, failure):
    held, alive = [], []

    def failing(stages, pool):
        held.append(weakref.ref(pool))
        stages[0]()
        raise failure("no room")

    monkeypatch.setattr(capture, "new_pool", lambda: torch.zeros(1))
    monkeypatch.setattr(capture, "capture", failing)
    trainer = truetune.Trainer(model=tiny_llama, precision="fp32", cuda_graphs=True, lora_r=4)
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda *_: alive.append([bool(x() is not None) for x in held])
    )
    trainer.forward_backward(sft_rows(2))
    assert alive == [[], [True], [False]]


def test_a_spoiled_capture_leaves_the_callers_stream_current(monkeypatch):
    streams = ["the caller's"]

    @contextmanager
    def graph(*_, **__):  # torch's raises as it ends the capture, before it switches back
        streams.append("a side stream")
        yield
        raise RuntimeError("the capture is invalid")

    stand_ins = {
        "graph": graph,
        "CUDAGraph": object,
        "current_stream": lambda: streams[-1],
        "set_stream": streams.append,
    }
    for name, value in (stand_ins | {"get_sync_debug_mode": int, "set_sync_debug_mode": str}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    with pytest.raises(capture.Uncapturable, match="invalid"):
        capture.capture([object])
    assert streams[-1] == "the caller's"


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"lora_dropout": 0.1}, "dropout and NEFTune change with the step"),
        ({"neftune_noise_alpha": 5}, "dropout and NEFTune change with the step"),
        ({"mlp_tile_tokens": 8}, "cannot be used with mlp_tile_tokens"),
        ({"lora_r": None}, "it is for adapters"),
        ({"fast_paths": False}, "from Ampere on"),
    ],
    ids=str,
)
def test_what_a_graph_cannot_hold_is_said(captured, tiny_llama, more, reason):
    with said_notices() as notices:
        trainer = truetune.Trainer(model=tiny_llama, precision="fp32", cuda_graphs=True, **{"lora_r": 4} | more)
        trainer.forward_backward(sft_rows(2))
    assert [reason in notice for notice in notices if "graphs" in notice] == [True] and not captured["replays"]
