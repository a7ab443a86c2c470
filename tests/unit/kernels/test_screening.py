"""Fast paths are screened in a child process. Here it runs on the CPU, with planted kernels."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

import truetune
from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_model, sft_rows
from truetune.distributed.engines import screening
from truetune.distributed.launch import failures
from truetune.distributed.world import World
from truetune.errors import RunError, notice_of
from truetune.kernels import cpu, cuda, startup_check
from truetune.kernels.config import KernelConfig
from truetune.kernels.fast_path import FastPath, falls_back_to
from truetune.kernels.screening import bench, child, first_blocks, verdicts
from truetune.kernels.screening.bench import Cost
from truetune.kernels.screening.verdicts import Verdict
from truetune.model.scorer import Scorer
from truetune.notices import recorded_notices
from truetune.planning.passes import passes_of

CPU = torch.device("cpu")
FAULT = "CUDA error: an illegal memory access was encountered"


def planted(*_):
    """These are nested, so they are pickled whole and the child need not import this file."""

    def after_the_norm(name, action):
        def hook(_module, _inputs, output):
            return action(output)

        return FastPath(name, lambda scorer: scorer.base.model.norm.register_forward_hook(hook).remove)

    def fault(_):
        raise RuntimeError(FAULT)

    def slow(_):
        bench.time.passed += 1

    return [
        FastPath("first"),
        after_the_norm("wrong", lambda output: output * 1.5),
        after_the_norm("slow", slow),
        after_the_norm("faulting", fault),
        FastPath("last"),
    ]


@pytest.fixture
def screened_on_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(screening, "_SCREENED_DEVICES", ("cpu",))
    monkeypatch.setattr(screening, "_SCREENED_FROM_WEIGHTS", 0)
    monkeypatch.setattr(cpu, "fast_paths", planted)


def answering(monkeypatch, found, failure=None):
    """Stand in for the child. Returns the list of the subjects that it is given."""
    given = []

    class Answered:
        def __init__(self, subjects):
            given.extend(subjects)
            self.verdicts = [found]
            self.failure = failure

        wait = cancel = lambda self: None

    monkeypatch.setattr(screening, "ChildScreening", Answered)
    monkeypatch.setattr(cpu, "fast_paths", lambda _: [FastPath("first"), FastPath("last")])
    return given


def started(**settings):
    with recorded_notices() as notices:
        trainer = truetune.Trainer(**{"precision": "fp32", "lora_r": 2, "device": "cpu"} | settings)
    return trainer, notices


def test_a_wrong_a_slow_and_a_deadly_kernel_each_cost_only_themselves(screened_on_cpu, tiny_llama, monkeypatch):
    subject = first_blocks.FirstBlocks.subject

    def with_planted(blocks, share):
        paths = planted()

        def offered(*_):
            def now():
                bench.time.passed += 1
                return bench.time.passed

            bench.time = SimpleNamespace(passed=0, perf_counter=now)  # in the child, so that no load sways a timing
            return paths

        return replace(subject(blocks, share), paths_for=offered)

    monkeypatch.setattr(first_blocks.FirstBlocks, "subject", with_planted)
    monkeypatch.setattr(first_blocks, "_FEWEST_TOKENS", 64)
    trainer, notices = started(model=tiny_llama, max_length=64, micro_batch_tokens=128)
    assert trainer.engine.scorer.plan.fast_paths == ("first", "last")
    assert trainer.forward_backward(sft_rows(2))["loss"] > 0

    (record,) = verdicts.latest_records(5)
    assert "llama, 1 of 2 blocks" in record.title
    found = {verdict.path: verdict for verdict in record.verdicts}
    assert [verdict.result for verdict in found.values()] == "kept kept wrong slower crashed kept".split()
    assert "illegal memory access" in found["faulting"].reason
    assert found["slow"].seconds == [1, 2] and found["last"].gradient_error < 1e-3
    said = [notice for notice in notices if notice.code.startswith("fast_path")]
    assert [notice.code for notice in said] == ["fast_path_off", "fast_path_slower", "fast_path_off"]

    monkeypatch.setattr(screening, "ChildScreening", None)  # the result is remembered
    again, notices = started(model=tiny_llama, max_length=50, micro_batch_tokens=120, learning_rate=0.1)
    assert again.engine.scorer.plan.fast_paths == ("first", "last")
    assert [notice for notice in notices if notice.code.startswith("fast_path")] == said
    rejected = screening.remembered_rejections(again.setup.spec, again.config, passes_of(again.setup), CPU)
    assert rejected == ["wrong", "slow", "faulting"]


@pytest.mark.parametrize("change", [{"precision": "bf16"}, {"lora_r": 4}, {"gradient_checkpointing": True}], ids=str)
def test_other_kernels_or_shapes_are_screened_anew(change, screened_on_cpu, tiny_llama, monkeypatch):
    given = answering(monkeypatch, [Verdict("first", "kept")])
    for settings in {}, {}, change:
        started(model=tiny_llama, **settings)
    assert len(given) == 2


@pytest.mark.parametrize("failure", [None, "the card is busy"])
def test_what_may_not_recur_is_not_remembered(failure, screened_on_cpu, tiny_llama, monkeypatch):
    answering(monkeypatch, [Verdict("first", "crashed", "killed", may_not_recur=failure is None)], failure)
    trainer, notices = started(model=tiny_llama)
    assert trainer.engine.scorer.plan.fast_paths == ("last",) and not verdicts.latest_records(5)
    assert ("screening_failed" in [notice.code for notice in notices]) == bool(failure)


def test_a_path_that_another_rank_rejects_is_off_here(screened_on_cpu, tiny_llama, monkeypatch):
    given = answering(monkeypatch, [])
    setup = started(model=tiny_llama, fast_paths=False)[0].setup

    class SecondRank(World):
        def distinct(self, value):
            return [screening.Rejections(["first"]), value] if isinstance(value, screening.Rejections) else [value]

        def minimum(self, count):
            return 0

    with screening.screening_meanwhile(setup.spec, setup.config, KernelConfig(), SecondRank(CPU, 1, 2)) as rejections:
        pass
    assert rejections.paths == ["first"] and not given  # the first rank has the same kind of card


def test_a_cpu_run_starts_no_child(tiny_llama, monkeypatch):
    monkeypatch.setattr(screening, "_SCREENED_FROM_WEIGHTS", 0)
    given = answering(monkeypatch, [])
    started(model=tiny_llama)
    assert not given


@pytest.mark.parametrize(
    ("script", "crashed", "failure"),
    [
        ("""print('["trying", "stuck"]', flush=True); import time; time.sleep(60)""", "did not finish", None),
        ("""print('["trying", "deadly"]', flush=True); import os; os.kill(os.getpid(), 15)""", "SIGTERM", None),
        ("import sys; sys.exit('no room')", None, "status 1 (no room)"),
    ],
)
def test_a_child_that_hangs_dies_or_cannot_start(script, crashed, failure, monkeypatch):
    finish = """import sys, pickle; pickle.load(sys.stdin.buffer)[1] and sys.exit(print('["done", null]'))"""
    monkeypatch.setattr(child, "_SERVE", f"{finish}\n{script}")
    monkeypatch.setattr(child, "_SECONDS_A_PATH", 3)
    screened = child.ChildScreening(["a subject"])
    assert list(screened.as_they_end()) == [0]
    if crashed:
        (verdict,) = screened.verdicts[0]
        assert crashed in verdict.reason and verdict.is_rejected and not screened.failure
        assert verdict.may_not_recur == (verdict.path == "stuck")
    else:
        assert failure in screened.failure and not screened.verdicts[0]


@pytest.mark.parametrize(
    ("with_path", "kept"),
    [
        (Cost(0.5, 200), True),
        (Cost(1.02, 100), True),
        (Cost(1.1, 100), False),
        (Cost(1.1, 80), True),
        (Cost(2, 80), False),
    ],
)
def test_a_path_is_kept_within_noise_or_for_the_memory_that_it_saves(with_path, kept):
    assert bench.is_worth_it(Cost(1.0, 100), with_path) == kept


def test_the_first_blocks_hold_one_of_each_kind():
    config = AutoConfig.for_model("gemma2", num_hidden_layers=12)
    assert first_blocks._blocks_needed(config, [], 12) == 2
    assert first_blocks._cut(config, 2).layer_types == ["sliding_attention", "full_attention"]
    names = [f"model.layers.{layer}.mlp.{'experts' if layer > 2 else 'up_proj'}.weight" for layer in range(12)]
    assert first_blocks._blocks_needed(AutoConfig.for_model("llama"), names, 12) == 4


def test_a_fault_in_the_run_itself_is_one_message_with_a_remedy(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda *_: planted()[-2:])
    with said_notices() as notices, pytest.raises(RunError, match=r"GPU faulted.*illegal memory") as raised:
        truetune.train(model=tiny_llama, data=sft_rows(4), output_dir=tmp_path, device="cpu")
    assert "fast_paths" in raised.value.settings and not any("is off" in text or "padded" in text for text in notices)

    with pytest.raises(RunError, match="GPU faulted"):
        started(model=tiny_llama)

    @falls_back_to(lambda: None, "a kernel")
    def kernel():
        raise RuntimeError(FAULT)

    with said_notices() as notices, pytest.raises(RuntimeError) as in_a_step:
        kernel()
    assert not notices and notice_of(in_a_step.value).code == "gpu_fault"
    assert str(failures.as_ours(in_a_step.value, 3)).startswith("Worker 3: The GPU faulted")


def test_with_no_c_compiler_no_triton_path_is_offered(monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with triton.knobs.runtime.scope(), said_notices() as notices:
        triton.knobs.runtime.interpret = False
        paths = cuda.fast_paths(Scorer(make_model(), CPU, torch.bfloat16))
    assert [path.name for path in paths] == ["attention", "adapters"]
    assert len(notices) == 1 and "needs a C compiler" in notices[0]
