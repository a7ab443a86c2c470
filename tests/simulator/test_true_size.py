"""The recipes at their true sizes, with no arithmetic. What these tests hold are counts, and not timings."""

import functools
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from tests.helpers.tiny import WORDS, write_jsonl
from tests.simulator.cards import GIB, H100, RTX4090
from tests.simulator.true_size import chats, read_no_weights, take_steps, tokenized, write_model
from truetune.distributed import mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.kernels.findings import Findings
from truetune.kernels.remembered import CheckRecord
from truetune.kernels.screening.verdicts import latest_records
from truetune.model.layers.heads import LogitTransform
from truetune.model.loading import make_trainable, skeleton
from truetune.runs.given import read_given
from truetune.runs.models.reading import read_spec

RECIPES = Path(__file__).parents[2] / "recipes"
LORA = {"lora_r": 16}
QLORA = {"lora_r": 16, "load_in_4bit": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("true-size")
    return functools.cache(lambda model: write_model(root / model, model))


@pytest.fixture(scope="module")
def step_of(simulator, folder_of, tmp_path_factory):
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


def take_steps_after_an_earlier_check(settings, steps):
    CheckRecord.read = lambda record: Findings(LogitTransform())
    return take_steps(settings, steps)


@pytest.fixture
def long_step_of(step_of, request):
    """For runs whose start-up check takes several times as long as their step. It is made only on request."""
    if request.config.getoption("--on-request"):
        return step_of
    return functools.partial(step_of, function=take_steps_after_an_earlier_check)


def recipe(name):
    """Return its settings, less those of where its results go, and of an optimizer that only a real card has."""
    settings = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    return {key: value for key, value in settings.items() if "hub" not in key and key not in ("report_to", "optim")}


def assert_as_planned(step, within=0.1):
    """The plan's `runtime` is its reserve for CUDA's context and the allocator's waste, which no tensor is part of."""
    planned = sum(step.planned.values()) - step.planned["runtime"]
    assert planned == pytest.approx(step.peak, rel=within)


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


def take_steps_after_screening(settings, steps):
    from tests.simulator import device

    device.screen_kernels(then="from tests.simulator import true_size; true_size.read_no_weights()")
    return take_steps(settings, steps)


def test_8b_lora_is_screened_and_launches_little(step_of):
    step = step_of(H100, "llama-8b", chats(32), LORA, function=take_steps_after_screening)
    (screened,) = latest_records(1)
    assert "1 of 32 blocks" in screened.title and "screening_failed" not in step.notices
    timed = {verdict.path: verdict.peak_bytes for verdict in screened.verdicts[1:] if verdict.result == "kept"}
    assert ("TF32", *timed) == step.fast_paths
    assert timed["feed-forward blocks"][1] < timed["feed-forward blocks"][0]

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


@pytest.mark.on_request
def test_70b_lora_on_eight_cards_gathers_little(long_step_of):
    step = long_step_of(H100, "llama-70b", chats(64), LORA | {"fsdp": True, "batch_size": 64}, ranks=8, steps=1)
    assert sum(step.passes) > 3500
    assert 140e9 < step.counts["bytes gathered"] <= 839e9 / 2
    assert_traffic_as_planned(step)
    assert_as_planned(step)


def load_a_share(settings):
    read_no_weights()
    torch.isfinite = lambda values: torch.tensor(True)  # peft asks this of merged weights, which are not computed
    config, _ = read_given(None, settings | {"fsdp": True, "precision": "bf16"})
    model = Parallelizer(read_spec(config), config, mesh.join(config).in_layout(config.layout)).load(0, ())
    assert all(weight.is_cuda for weight in model.parameters())
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    ("settings", "most_gib"),
    [({}, 9), (LORA | {"use_dora": True}, 5), (LORA | {"load_in_8bit": True}, 4)],
    ids=["merged", "dora", "8-bit"],
)
def test_no_rank_ever_holds_the_whole_model(simulator, folder_of, tmp_path, settings, most_gib):
    """Whole, it takes 30 GiB in fp32, 15 in bf16 and 8.5 in 8 bits. The embedding and the head are divided last."""
    model = folder_of("llama-8b")
    if not settings:
        config, _ = read_given(None, {"model": model, "lora_r": 1})
        spec = read_spec(config)
        make_trainable(skeleton(spec), spec, config, 0).save_pretrained(tmp_path)
        model = str(tmp_path)
    peak = simulator.call(H100, load_a_share, settings | {"model": model}, ranks=8, computes=False)
    assert peak < most_gib * GIB


def test_glm_flash_on_eight_cards(long_step_of):
    step = long_step_of(H100, "glm-4.7-flash", chats(64), recipe("glm_flash_sft"), ranks=8)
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


def test_128k_tokens_fit_in_23_gib(long_step_of):
    rows = [tokenized(1 << 17, random.Random(0))]
    step = long_step_of(
        replace(RTX4090, gib=23), "llama-8b", rows, QLORA | {"batch_size": 1, "max_length": 1 << 17}, steps=1
    )
    assert step.passes == [1 << 17] and step.peak < 22 * GIB
    assert_as_planned(step, within=0.03)  # the card is nearly full
