"""The recipes at their true sizes, with no arithmetic. What these tests hold are counts, and not timings."""

import functools
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.helpers.tiny import WORDS, write_jsonl
from tests.simulator.cards import GIB, H100, RTX4090
from tests.simulator.true_size import chats, take_steps, tokenized, write_model

RECIPES = Path(__file__).parents[2] / "recipes"
LORA = {"lora_r": 16}
QLORA = {"lora_r": 16, "load_in_4bit": True}


@pytest.fixture(scope="module")
def step_of(simulator, tmp_path_factory):
    root = tmp_path_factory.mktemp("true-size")

    @functools.cache
    def folder_of(model):
        return write_model(root / model, model)

    def step_of(card, model, rows, settings, ranks=1, steps=2, function=take_steps):
        data = write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)
        settings = {"max_length": 2048} | settings | {"model": folder_of(model), "data": data, "max_steps": steps}
        step = simulator.call(card, function, settings, steps, ranks=ranks, computes=False)
        print(
            f"{step.operations} operations, {step.copies} copies, passes of {step.passes}, peak {step.peak / GIB:.2f}"
        )
        print({name: round(size / GIB, 2) for name, size in step.planned.items()}, step.counts["bytes gathered"])
        assert not step.notices.keys() & {"fast_path_off", "kernel_failed", "padded", "out_of_memory", "may_not_fit"}
        return step

    return step_of


def recipe(name):
    """Return its settings, less those of where its results go, and of an optimizer that only a real card has."""
    settings = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    return {key: value for key, value in settings.items() if "hub" not in key and key not in ("report_to", "optim")}


def assert_as_planned(step):
    """The plan's `runtime` is its reserve for CUDA's context and the allocator's waste, which no tensor is part of."""
    planned = sum(step.planned.values()) - step.planned["runtime"]
    assert planned == pytest.approx(step.peak, rel=0.1)


def assert_traffic_as_planned(step):
    operators = {
        "all-gather": "_allgather_base_",
        "reduce-scatter": "_reduce_scatter_base_",
        "all-reduce": "allreduce_",
        "all-to-all": "alltoall_base_",
    }
    counted = {kind: step.counts[f"bytes of {name}"] for kind, name in operators.items()}
    planned = {kind: sum(each.payload for each in step.exchanges if each.kind == kind) for kind in operators}
    assert planned == pytest.approx(counted, rel=0.05, abs=0.001 * sum(counted.values()))


def test_8b_lora_launches_little(step_of):
    step = step_of(H100, "llama-8b", chats(32), LORA)
    assert sum(step.passes) > 6000
    assert step.operations <= 4500
    assert step.copies <= 308
    assert step.counts["waits"] <= 2  # for the loss, and for the gradient's norm
    assert step.peak < 32 * GIB  # Unsloth's on such rows
    assert_as_planned(step)


def take_steps_without_triton(settings, steps):
    sys.modules["triton"] = None
    return take_steps(settings, steps)


def test_the_plan_follows_the_fast_paths_that_were_kept(step_of):
    step = step_of(replace(H100, gib=39.4), "llama-8b", chats(32), LORA, function=take_steps_without_triton)
    assert "norms" not in step.fast_paths
    assert "a pass takes more memory" in step.notices["saves_memory"]
    assert_as_planned(step)


def test_8b_in_full_on_eight_cards_takes_two_passes_at_most(step_of):
    step = step_of(H100, "llama-8b", chats(256), {"fsdp": True, "batch_size": 128}, ranks=8)
    assert len(step.passes) <= 2
    assert_as_planned(step)


def test_70b_lora_on_eight_cards_gathers_little(step_of):
    step = step_of(H100, "llama-70b", chats(64), LORA | {"fsdp": True, "batch_size": 64}, ranks=8, steps=1)
    assert sum(step.passes) > 3500
    assert 140e9 < step.counts["bytes gathered"] <= 839e9 / 2
    assert_traffic_as_planned(step)
    assert_as_planned(step)


def test_glm_flash_on_eight_cards(step_of):
    step = step_of(H100, "glm-4.7-flash", chats(64), recipe("glm_flash_sft"), ranks=8)
    assert step.counts["operation aten::_grouped_mm"]
    assert_as_planned(step)
    assert_traffic_as_planned(step)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama-8b-2-layers", LORA),
        ("llama-8b-2-layers", {"fsdp": True}),
        ("llama-8b-2-layers", {"fsdp_shard_size": 256, "tensor_parallel_size": 2, "gradient_checkpointing": True}),
        ("llama-8b-2-layers", QLORA | {"fsdp_shard_size": 1024, "context_parallel_size": 2}),
        ("experts-2-layers", {"expert_parallel_size": 8, "fsdp_shard_size": 16}),
    ],
    ids=["ddp", "fsdp", "tensor", "context", "experts"],
)
def test_the_plans_traffic_is_what_one_of_1024_ranks_counts(step_of, model, layout):
    rows = [tokenized(64, random.Random(seed)) for seed in range(1536)]
    settings = layout | {"batch_size": 1536, "micro_batch_tokens": 64}
    step = step_of(H100, model, rows, settings, ranks=1024)
    assert len(step.passes) > 1
    assert_traffic_as_planned(step)
    assert not step.start_up["objects gathered"]
    if layout == {"fsdp": True}:
        assert step.config.layout.fsdp_shard_size < 1024 and "hybrid_sharding" in step.notices


def test_a_rank_starts_with_the_same_work_among_16_as_among_1024(step_of):
    settings = {"fsdp_shard_size": 8, "batch_size": 16}
    few, many = (step_of(H100, "llama-8b-2-layers", chats(16), settings, ranks, steps=1) for ranks in (16, 1024))
    assert few.start_up["collectives"] > 10
    assert many.start_up == few.start_up
    assert many.peak == few.peak


def test_gemma_7b_qlora_dpo_fits_in_15_gib(step_of):
    rng = random.Random(0)
    parts = ("prompt", "chosen", "rejected")
    pairs = [{part: " ".join(rng.choices(WORDS, k=rng.randint(100, 700))) for part in parts} for _ in range(16)]
    settings = recipe("zephyr_gemma_qlora_dpo") | {"gradient_accumulation_steps": 1}  # further passes are no larger
    step = step_of(replace(RTX4090, gib=15), "gemma-7b", pairs, settings)
    assert_as_planned(step)


def test_128k_tokens_fit_in_23_gib(step_of):
    rows = [tokenized(1 << 17, random.Random(0))]
    step = step_of(
        replace(RTX4090, gib=23), "llama-8b", rows, QLORA | {"batch_size": 1, "max_length": 1 << 17}, steps=1
    )
    assert step.passes == [1 << 17] and step.peak < 22 * GIB
    assert_as_planned(step)
