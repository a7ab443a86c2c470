"""DDP's reduction, and hybrid sharding."""

from collections import Counter

import pytest
import torch
from torch import distributed, nn

import truetune
from tests.helpers.layout_runs import CONTEXT, LORA, PIPELINE, TENSOR, Runs, assert_same_run
from tests.helpers.workers import on_workers
from tests.unit.training.test_trainer import token_rows
from truetune.config import RunConfig
from truetune.distributed import mesh
from truetune.distributed.data_parallel import GradientReducer
from truetune.distributed.rules import why_refused
from truetune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("few_general_prompts")

HYBRID = {"fsdp_shard_size": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("data-parallel"))


def _reduce_a_chain():
    """Each rank scales a value by a chain of weights, large enough for several buckets. Rank 1 skips the last."""
    world = mesh.join(RunConfig.of(device="cpu"))
    chain = [nn.Parameter(torch.ones(600, 500).T) for _ in range(3)]
    unused = nn.Parameter(torch.ones(2))
    reducer = GradientReducer([*chain, unused], world.data.group)
    events = []
    all_reduce = distributed.all_reduce
    distributed.all_reduce = lambda *given, **options: events.append("sum") or all_reduce(*given, **options)
    pattern = torch.arange(300_000.0).view(500, 600) % 7

    def loss():
        value = pattern * (world.rank + 1)
        for number, weight in enumerate(chain[: 3 - world.rank]):
            value = value * weight
            value.register_hook(lambda _, number=number: events.append(f"layer {number}"))
        return value.sum()

    loss().backward()
    addresses = [weight.grad.data_ptr() for weight in chain[:2]]
    events.clear()
    reducer.reduce(loss())
    for weight, factor in zip(chain, (6, 6, 2), strict=True):
        assert torch.equal(weight.grad, factor * pattern)
    assert unused.grad is None
    return events, addresses == [weight.grad.data_ptr() for weight in chain[:2]]


def test_sums_start_during_the_backward_pass_and_gradients_are_held_once():
    for events, in_place in on_workers(2, _reduce_a_chain):
        assert events.index("sum") < events.index("layer 0")
        assert in_place


def _train_out_of_memory(settings):
    """Rank 1 runs out of memory once, in the middle of the backward pass that reduces."""
    reduce, failures = GradientReducer.reduce, [torch.OutOfMemoryError("out of memory")]

    def fail(_):
        if failures:
            raise failures.pop()

    def failing(reducer, loss=None):
        if loss is not None and distributed.get_rank() == 1:
            list(reducer._ddp.parameters())[5].register_hook(fail)
        reduce(reducer, loss)

    GradientReducer.reduce = failing
    return truetune.train(**settings), failures


def test_a_rank_that_runs_out_of_memory_during_the_sums_changes_no_update(runs):
    settings = runs.settings("llama", "sft", micro_batch_tokens=512)
    (result, _), (_, failures_left) = on_workers(2, _train_out_of_memory, settings)
    assert not failures_left
    assert_same_run(result, runs.alone("llama", "sft"))


def test_hybrid_sharding_gives_the_run_of_one_process(runs):
    result = runs.check(4, HYBRID, "llama", "sft")
    assert "FSDP2 2, replicas 2" in dict(RunFolder(result.output_dir).state().summary)["device"]


def _hybrid_steps(model, layout):
    """Return a step that follows a failed call, this rank's count of values, and the sums that cross replicas."""
    trainer = truetune.Trainer(model=model, precision="fp32", optim="sgd", micro_batch_tokens=8, **layout)
    calls = Counter()

    def fails_later(log_probs, _):
        calls["loss"] += 1
        if calls["loss"] == 2:
            raise ValueError("a bad loss")
        return -100 * log_probs.sum()

    with pytest.raises(ValueError, match="a bad loss"):
        trainer.forward_backward(token_rows(16), loss=fails_later)
    trainer.forward_backward(token_rows(16))
    line = trainer.optim_step(0.5)
    if not layout:
        return line
    all_reduce = distributed.all_reduce
    distributed.all_reduce = lambda *given, **options: (
        calls.update([options.get("group")]) or all_reduce(*given, **options)
    )
    trainer.forward_backward(token_rows(16))
    return line, calls[trainer.engine.world.sharding.replica.group]


def test_replicas_sum_once_a_call_and_keep_nothing_of_a_failed_one(tiny_llama):
    expected = _hybrid_steps(tiny_llama, {})
    for line, sums in on_workers(2, _hybrid_steps, tiny_llama, {"fsdp_shard_size": 1}):
        assert line == pytest.approx(expected, rel=2e-4)
        assert sums == 3  # two blocks and the root


@pytest.mark.on_request
@pytest.mark.parametrize(
    ("count", "layout", "model", "objective", "more"),
    [
        (4, HYBRID, "llama", "dpo", LORA),
        (4, HYBRID, "llama", "sft", {"optim": "muon"}),
        (4, HYBRID | CONTEXT, "llama", "sft", {}),
        (4, HYBRID | {"expert_parallel_size": 2}, "sparse", "sft", {}),
        (4, {"fsdp_shard_size": 1} | PIPELINE, "llama", "sft", {}),
        (4, {"fsdp_shard_size": 1} | TENSOR, "gpt2", "sft", LORA),
        (4, TENSOR, "gpt2", "sft", LORA),
    ],
    ids=["lora", "muon", "context", "experts", "pipeline", "tensor", "ddp-tensor"],
)
def test_replicas_combine_with_the_other_layouts(runs, count, layout, model, objective, more):
    runs.check(count, layout, model, objective, **more)


@pytest.mark.parametrize(
    ("settings", "processes", "words"),
    [
        ({"fsdp_shard_size": 3}, 4, "fsdp_shard_size is 3, which does not divide"),
        (HYBRID | TENSOR, 6, "fsdp_shard_size x tensor_parallel_size is 4"),
        (HYBRID | {"expert_parallel_size": 4}, 4, "does not divide fsdp_shard_size"),
    ],
)
def test_groups_that_do_not_divide_are_refused(settings, processes, words):
    assert words in why_refused(RunConfig.of(fsdp=True, **settings), None, processes).text


def _distinct_values():
    world = mesh.join(RunConfig.of(device="cpu"))
    return world.distinct("baab"[world.rank]), world.agree([None, None, "late", "later"][world.rank])


def test_ranks_learn_their_different_values_without_a_gather():
    assert on_workers(4, _distinct_values) == [(["b", "a"], "late")] * 4
