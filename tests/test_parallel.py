"""Each layout against one process, step by step, in fp32.

The rows are of uneven length, the embeddings are tied, and 9 rows in steps of 4 leave a last step in which every
data rank but one has no example.
"""

import functools
import itertools
import json
import os

import pytest
import torch
from safetensors.torch import load_file
from tiny import pair_rows, save_model, sft_rows, write_jsonl
from workers import on_workers, train_on

import truetune

LORA = {"lora_r": 4, "lora_dropout": 0.1}
DDP, FSDP, OFFLOAD = {}, {"fsdp": True}, {"fsdp": True, "fsdp_cpu_offload": True}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
RECOMPUTING = {"gradient_checkpointing": True}
_MODELS = {
    "llama": ("llama", {"num_hidden_layers": 3, "attention_dropout": 0.1}),
    "gpt2": ("gpt2", {"num_hidden_layers": 4}),  # with dropout, biases and a fused projection
    "untied": ("qwen3", {"tie_word_embeddings": False, "head_dim": 8}),  # with norms on each head
    "fused": ("phi3", {"sliding_window": 6}),
    "experts": ("mixtral", {"num_local_experts": 3, "router_aux_loss_coef": 0.1}),
    "wide": ("llama", {"hidden_size": 64}),
}


class Runs:
    def __init__(self, root):
        self.root, self._numbers, self._alone = root, itertools.count(), {}

    def folder(self):
        return self.root / f"run-{next(self._numbers)}"

    @functools.cache  # noqa: B019
    def model(self, name):
        family, overrides = _MODELS[name]
        return save_model(self.root / name, family, **overrides)

    @functools.cache  # noqa: B019
    def data(self, objective, count, seed):
        rows = pair_rows(count, seed) if objective in ("dpo", "ipo", "simpo", "orpo") else sft_rows(count, seed)
        if objective == "kto":
            rows = [row | {"label": at % 3 > 0} for at, row in enumerate(rows)]
        if objective == "pretrain":
            rows = [{"text": row["completion"]} for row in rows]
        return write_jsonl(self.root / f"{objective}-{count}.jsonl", rows)

    def zero(self, stage, **options):
        file = self.folder().with_suffix(".json")
        automatic = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "gradient_clipping": "auto"}
        file.write_text(json.dumps(automatic | {"zero_optimization": {"stage": stage} | options}))
        return {"deepspeed": str(file)}

    def settings(self, model, objective, **more):
        return {
            "model": self.model(model),
            "objective": objective,
            "data": self.data(objective, 9, 0),
            "eval_data": self.data(objective, 3, 1),
            "output_dir": str(self.folder()),
            "device": "cpu",
            "precision": "fp32",
            "batch_size": 4,
            "micro_batch_tokens": 32,
            "learning_rate": 3e-3,
            "adam_epsilon": 1e-4,  # or Adam would make full-sized steps of rounding errors
            "weight_decay": 0.1,
            "sample_max_new_tokens": 1,
            **({"max_length": 16} if objective == "pretrain" else {}),
        } | more

    def alone(self, model, objective, **more):
        key = json.dumps([model, objective, more])
        if key not in self._alone:
            self._alone[key] = truetune.train(**self.settings(model, objective, **more))
        return self._alone[key]

    def check(self, count, layout, model, objective, tolerance=2e-4, **more):
        result = train_on(count, **self.settings(model, objective, **more | layout))
        assert_same_run(result, self.alone(model, objective, **more), tolerance)
        return result


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("layouts"))


def saved_weights(result):
    (file,) = result.output_dir.glob("*.safetensors")
    return load_file(file)


def assert_same_run(found, expected, tolerance=2e-4):
    assert expected.steps >= 3 and expected.eval
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        # An accuracy can turn on the last bit of a margin of zero.
        wanted = {name: value for name, value in theirs.items() if name != "seconds" and "accuracy" not in name}
        assert ours.keys() == theirs.keys()
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=tolerance, abs=tolerance / 4)
    torch.testing.assert_close(saved_weights(found), saved_weights(expected), rtol=0, atol=tolerance)
    counts = [dict(json.loads((run.output_dir / "state.json").read_text())["summary"]) for run in (found, expected)]
    assert counts[0]["parameters"] == counts[1]["parameters"]


def named(*layouts):
    names = {"ddp": DDP, "fsdp": FSDP, "offload": OFFLOAD, "tensor": TENSOR, "pipeline": PIPELINE}
    return [pytest.param(names[name], id=name) for name in layouts]


@pytest.mark.parametrize("layout", named("ddp", "fsdp", "tensor", "pipeline"))
@pytest.mark.parametrize(
    ("model", "objective", "more"),
    [("llama", "sft", {}), ("llama", "dpo", LORA), ("gpt2", "sft", LORA), ("gpt2", "dpo", {}), ("untied", "kto", {})],
    ids=["llama-sft", "llama-dpo-lora", "gpt2-sft-lora", "gpt2-dpo", "untied-kto"],
)
def test_a_layout_gives_the_run_of_one_process(runs, layout, model, objective, more):
    runs.check(2, layout, model, objective, **more)


@pytest.mark.parametrize(
    ("layout", "objective"),
    [(DDP, "ipo"), (OFFLOAD, "simpo"), (TENSOR, "orpo"), (PIPELINE, "ipo"), (PIPELINE, "pretrain")],
)
def test_the_other_objectives(runs, layout, objective):
    runs.check(2, layout, "llama", objective)


@pytest.mark.parametrize("layout", named("fsdp", "tensor", "pipeline"))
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


def test_fsdp_with_muon(runs):
    runs.check(2, FSDP, "llama", "sft", optim="muon")


def test_fsdp_with_dora(runs):
    runs.check(2, FSDP, "llama", "sft", lora_r=4, use_dora=True)


@pytest.mark.parametrize("layout", named("fsdp", "tensor"))
def test_bf16_follows_one_process(runs, layout):
    runs.check(2, layout, "llama", "sft", tolerance=0.03, precision="bf16")


@pytest.mark.parametrize(("layout", "bits"), [(DDP, 4), (FSDP, 4), (FSDP, 8)])
def test_qlora(runs, layout, bits):
    pytest.importorskip("bitsandbytes")
    runs.check(2, layout, "wide", "sft", lora_r=4, **{f"load_in_{bits}bit": True})


@pytest.mark.parametrize("layout", named("fsdp", "pipeline"))
@pytest.mark.parametrize(
    "embeddings", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"new_tokens": ["river"]}], ids=["whole", "rows"]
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


@pytest.mark.skipif(not os.environ.get("TRUETUNE_TEST_EIGHT"), reason="set TRUETUNE_TEST_EIGHT=1 for 8 processes")
@pytest.mark.parametrize("data", named("ddp", "fsdp"))
@pytest.mark.parametrize(("model", "objective", "more"), [("llama", "sft", {}), ("gpt2", "dpo", LORA)])
def test_data_tensor_and_pipeline_together(runs, data, model, objective, more):
    runs.check(8, data | TENSOR | PIPELINE, model, objective, **more)


@pytest.mark.parametrize(
    ("stage", "offload", "model", "objective", "more"),
    [
        (1, False, "llama", "sft", {}),
        (1, False, "llama", "dpo", LORA),
        (2, True, "llama", "sft", {}),
        (2, False, "gpt2", "dpo", {}),
        (3, False, "llama", "sft", {}),
        (3, True, "llama", "dpo", LORA),
        (3, False, "untied", "kto", {}),
    ],
)
def test_deepspeed(runs, stage, offload, model, objective, more):
    pytest.importorskip("deepspeed")
    options = {"offload_optimizer": {"device": "cpu"}} if offload else {}
    runs.check(2, runs.zero(stage, reduce_bucket_size="auto", **options), model, objective, **more)


def _evaluate(settings):
    return truetune.evaluate(**settings)


def test_evaluation_alone_is_a_total_over_the_ranks(runs):
    settings = {"model": runs.model("llama"), "data": runs.data("sft", 9, 0), "precision": "fp32", "device": "cpu"}
    expected = truetune.evaluate(**settings)
    for found in on_workers(2, _evaluate, settings | FSDP):
        assert found == pytest.approx(expected, rel=1e-5)
