"""Each layout against one process, step by step, in fp32."""

import os

import pytest

import truetune
from tests.helpers.layout_runs import (
    BF16,
    DDP,
    FSDP,
    LORA,
    OFFLOAD,
    PIPELINE,
    RECOMPUTING,
    TENSOR,
    Runs,
    Tolerance,
    assert_same_run,
    assert_same_updates,
    first_weights,
    named,
    saved_weights,
)
from tests.helpers.workers import on_workers, train_on
from truetune.distributed.engines.engine import Engine
from truetune.model.wrappers import local

pytestmark = pytest.mark.usefixtures("few_general_prompts")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("layout", named("ddp", "fsdp", "tensor", "pipeline"))
@pytest.mark.parametrize(
    ("model", "objective", "more"),
    [("llama", "sft", {}), ("llama", "dpo", LORA), ("untied", "kto", {})],
    ids=["llama-sft", "llama-dpo-lora", "untied-kto"],
)
def test_a_layout_gives_the_run_of_one_process(runs, layout, model, objective, more):
    runs.check(2, layout, model, objective, **more)


@pytest.mark.parametrize(
    ("layout", "objective"),
    [(DDP, "ipo"), (OFFLOAD, "simpo"), (TENSOR, "orpo"), (PIPELINE, "pretrain")],
)
def test_the_other_objectives(runs, layout, objective):
    runs.check(2, layout, "llama", objective)


@pytest.mark.parametrize("layout", named("ddp", "fsdp", "tensor", "pipeline"))
def test_dropout_is_the_same_when_activations_are_recomputed(runs, layout):
    runs.check(2, layout | RECOMPUTING, "gpt2", "sft", **LORA)


@pytest.mark.parametrize("layout", named("fsdp", "tensor", "pipeline"))
def test_new_weights_are_the_same(runs, layout):
    runs.check(2, layout, "gpt2", "pretrain", from_scratch=True)


@pytest.mark.parametrize("layout", named("fsdp", "pipeline"))
def test_padded_batches(runs, layout):
    runs.check(2, layout | {"packing": False}, "gpt2", "dpo")


def test_tensor_parallel_with_gathered_projections(runs):
    runs.check(2, TENSOR, "fused", "sft", **LORA)


def test_fsdp_with_experts_and_their_balance_loss(runs):
    assert "balance_loss" in runs.check(2, FSDP, "experts", "sft").metrics[0]


@pytest.mark.parametrize("layout", named("fsdp", "tensor"))
def test_muon(runs, layout):
    runs.check(2, layout, "llama", "sft", optim="muon")


DORA = {"lora_r": 4, "use_dora": True}


@pytest.mark.parametrize(
    ("layout", "model", "earlier", "later"),
    [
        (FSDP, "gpt2", LORA, DORA),
        (PIPELINE, "llama", DORA, {}),
        (FSDP, "experts", {"lora_r": 4, "modules_to_save": ["o_proj"]}, {}),
    ],
    ids=["dora-after-lora", "merged-dora", "merged-experts"],
)
def test_what_starts_from_whole_matrices(runs, layout, model, earlier, later):
    start = {"model": str(runs.alone(model, "sft", **earlier).output_dir)}
    found = train_on(2, **runs.settings(model, "sft", **later, **layout) | start)
    assert_same_run(found, truetune.train(**runs.settings(model, "sft", **later) | start))


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.on_request)])
def test_fsdp_with_quantized_dora(runs, bits):
    pytest.importorskip("bitsandbytes")
    runs.check(2, FSDP, "wide", "sft", **DORA, **{f"load_in_{bits}bit": True})


@pytest.mark.parametrize("layout", named("fsdp", "tensor"))
def test_bf16_follows_one_process(runs, layout):
    runs.check(2, layout, "llama", "sft", tolerance=BF16, precision="bf16")


def test_an_adapter_on_sharded_bf16_weights(runs):
    runs.check(2, FSDP, "llama", "sft", tolerance=Tolerance(0.02, 0.3), precision="bf16", lora_r=3)


def _train_with_a_short_step(settings):
    """One rank moves its shard of one matrix half as far as it should."""
    update = Engine.update

    def faulty(engine, *arguments):
        weight = local(engine.trained[3].parameter)
        before = weight.clone()
        update(engine, *arguments)
        weight.lerp_(before, 0.5 * engine.world.rank)

    Engine.update = faulty
    return truetune.train(**settings)


def test_the_comparison_in_bf16_catches_a_wrong_update(runs):
    result, _ = on_workers(2, _train_with_a_short_step, runs.settings("llama", "sft", precision="bf16", **FSDP))
    expected = runs.alone("llama", "sft", precision="bf16")
    with pytest.raises(AssertionError, match="v_proj"):
        assert_same_updates(saved_weights(result), saved_weights(expected), first_weights(expected), BF16.updates)


@pytest.mark.parametrize(("layout", "bits"), [pytest.param(DDP, 4, marks=pytest.mark.on_request), (FSDP, 4), (FSDP, 8)])
def test_qlora(runs, layout, bits):
    pytest.importorskip("bitsandbytes")
    runs.check(2, layout, "wide", "sft", lora_r=4, **{f"load_in_{bits}bit": True})


@pytest.mark.parametrize("layout", named("fsdp", "pipeline"))
@pytest.mark.parametrize(
    "embeddings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"new_tokens": ["<mark>"]}], ids=["whole", "rows"]
)
def test_an_adapter_with_trained_embeddings_is_saved_whole(runs, layout, embeddings):
    weights = saved_weights(runs.check(2, layout, "llama", "sft", lora_r=4, **embeddings))
    assert any("embed_tokens" in name and value.shape[1] == 32 for name, value in weights.items())


def test_a_separate_reference_model(runs):
    runs.check(2, FSDP, "llama", "dpo", ref_model=runs.model("wide"))


@pytest.mark.parametrize(
    ("layout", "model", "objective", "more"),
    [
        (FSDP | TENSOR, "gpt2", "sft", LORA),
        (FSDP | PIPELINE, "llama", "sft", {}),
        (TENSOR | PIPELINE, "gpt2", "dpo", {}),
        (PIPELINE, "llama", "dpo", LORA),
        ({"pipeline_parallel_size": 4}, "gpt2", "dpo", {}),
    ],
    ids=["fsdp-tensor", "fsdp-pipeline", "tensor-pipeline", "ddp-pipeline", "four-stages"],
)
def test_four_processes(runs, layout, model, objective, more):
    runs.check(4, layout, model, objective, **more)


@pytest.mark.parametrize("layout", named("ddp", "fsdp"))
def test_a_multimodal_model(runs, layout):
    runs.check(2, layout, "multimodal", "sft")


@pytest.mark.skipif(not os.environ.get("TRUETUNE_TEST_EIGHT"), reason="set TRUETUNE_TEST_EIGHT=1 for 8 processes")
@pytest.mark.parametrize("data", named("ddp", "fsdp"))
@pytest.mark.parametrize(("model", "objective", "more"), [("llama", "sft", {}), ("gpt2", "dpo", LORA)])
def test_data_tensor_and_pipeline_together(runs, data, model, objective, more):
    runs.check(8, data | TENSOR | PIPELINE, model, objective, **more)


@pytest.mark.parametrize(
    ("stage", "offload", "model", "objective", "more"),
    [
        pytest.param(1, False, "llama", "sft", {}, marks=pytest.mark.on_request),
        (2, True, "llama", "sft", {}),
        (2, False, "gpt2", "dpo", {}),
        pytest.param(3, False, "llama", "sft", {}, marks=pytest.mark.on_request),
        (3, True, "llama", "dpo", LORA),
        (3, False, "untied", "kto", {}),
        (3, False, "experts", "sft", {}),
        (3, False, "multimodal", "sft", {}),
        (3, False, "gpt2", "pretrain", {"from_scratch": True}),
    ],
)
def test_deepspeed(runs, stage, offload, model, objective, more):
    pytest.importorskip("deepspeed")
    options = {"offload_optimizer": {"device": "cpu"}} if offload else {}
    runs.check(2, runs.zero(stage, reduce_bucket_size="auto", **options), model, objective, **more)


def test_deepspeed_in_bf16(runs):
    pytest.importorskip("deepspeed")
    runs.check(2, runs.zero(3), "llama", "sft", tolerance=BF16, precision="bf16")


def _evaluate(settings):
    return truetune.evaluate(**settings)


def test_evaluation_alone_is_a_total_over_the_ranks(runs):
    settings = {"model": runs.model("llama"), "data": runs.data("sft", 9, 0), "precision": "fp32", "device": "cpu"}
    expected = truetune.evaluate(**settings)
    for found in on_workers(2, _evaluate, settings | FSDP):
        assert found == pytest.approx(expected, rel=1e-5)
