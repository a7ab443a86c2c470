"""Tiny runs on several processes, beside the same runs on one.

The rows are of uneven length, most embeddings are tied, and 9 rows in steps of 4 leave a last step in which every
data rank but one has no example.
"""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

import truetune
from tests.helpers.architectures import save_family
from tests.helpers.tiny import pair_rows, save_model, sft_rows, write_jsonl
from tests.helpers.workers import train_on


class Tolerance(NamedTuple):
    metrics: float
    updates: float  # a share of how far each tensor moved


FP32, BF16 = Tolerance(2e-4, 1e-3), Tolerance(0.02, 0.15)
_DECIDE_THE_START = (
    *("model", "seed", "precision", "device", "from_scratch", "max_length", "load_in_4bit", "load_in_8bit"),
    *("lora_r", "use_dora", "modules_to_save", "new_tokens"),
)
LORA = {"lora_r": 4, "lora_dropout": 0.1}
DDP, FSDP, OFFLOAD = {}, {"fsdp": True}, {"fsdp": True, "fsdp_cpu_offload": True}
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
CONTEXT = {"context_parallel_size": 2}
EXPERTS = {"fsdp": True, "expert_parallel_size": 2}
RECOMPUTING = {"gradient_checkpointing": True}
_MODELS = {
    "llama": ("llama", {"num_hidden_layers": 3, "attention_dropout": 0.1}),
    "gpt2": ("gpt2", {"num_hidden_layers": 4}),  # with dropout, biases and a fused projection
    "untied": ("qwen3", {"tie_word_embeddings": False, "head_dim": 8}),  # with norms on each head
    "fused": ("phi3", {"sliding_window": 6}),
    "experts": ("mixtral", {"num_local_experts": 3, "router_aux_loss_coef": 0.1}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 6}),
    "sparse": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 1, "hidden_size": 64}),
    "wide": ("llama", {"hidden_size": 64}),
}


class Runs:
    def __init__(self, root):
        self.root, self._numbers, self._alone = root, itertools.count(), {}

    def folder(self):
        return self.root / f"run-{next(self._numbers)}"

    @functools.cache  # noqa: B019
    def model(self, name):
        if name == "multimodal":
            return save_family(self.root / name, "gemma3")[0]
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
            **({"max_length": 10} if objective == "pretrain" else {}),
        } | more

    def alone(self, model, objective, **more):
        key = json.dumps([model, objective, more])
        if key not in self._alone:
            self._alone[key] = truetune.train(**self.settings(model, objective, **more))
        return self._alone[key]

    def check(self, count, layout, model, objective, tolerance=FP32, **more):
        result = train_on(count, **self.settings(model, objective, **more | layout))
        assert_same_run(result, self.alone(model, objective, **more), tolerance)
        return result


def saved_weights(result):
    (file,) = result.output_dir.glob("*.safetensors")
    return load_file(file)


def first_weights(result):
    head = {"objective": "reward"} if result.settings.objective == "reward" else {}
    return _untrained(**head, **{name: getattr(result.settings, name) for name in _DECIDE_THE_START})


@functools.cache
def _untrained(**settings):
    with tempfile.TemporaryDirectory() as folder:
        (file,) = Path(truetune.Trainer(**settings).save(folder)).glob("*.safetensors")
        return {name: value.clone() for name, value in load_file(file).items()}


def assert_same_updates(found, expected, start, tolerance):
    """Weights move so little that any two runs end near each other. Their updates tell them apart."""
    assert found.keys() == expected.keys()
    moved = {name: (value.double() - start[name]).norm() for name, value in expected.items()}
    assert max(moved.values()) > 0
    for name, value in expected.items():
        assert (found[name].double() - value).norm() <= tolerance * moved[name], name


def assert_same_run(found, expected, tolerance=FP32):
    assert expected.steps >= 3 and expected.eval
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        # An accuracy can turn on the last bit of a margin of zero.
        wanted = {name: value for name, value in theirs.items() if name != "seconds" and "accuracy" not in name}
        assert ours.keys() == theirs.keys()
        assert {name: ours[name] for name in wanted} == pytest.approx(
            wanted, rel=tolerance.metrics, abs=tolerance.metrics / 4
        )
    assert_same_updates(saved_weights(found), saved_weights(expected), first_weights(expected), tolerance.updates)
    counts = [dict(json.loads((run.output_dir / "state.json").read_text())["summary"]) for run in (found, expected)]
    assert counts[0]["parameters"] == counts[1]["parameters"]
    assert_same_verdict(found.verdict, expected.verdict, tolerance, with_kl=not found.settings.fixed_shapes)


def assert_same_verdict(found, expected, tolerance=FP32, with_kl=True):
    """A small fixed shape has no room for the general prompts, and so no KL."""

    def figures(verdict):
        main = verdict["metrics"].get("loss") or verdict["metrics"]["reward"]
        return [verdict["rows"], verdict["near_copies"]["rows"], main["baseline"], main["candidate"]]

    assert figures(found) == pytest.approx(figures(expected), rel=tolerance.metrics, abs=tolerance.metrics / 4)
    kls = [verdict.get("general", {}).get("kl") for verdict in (found, expected)]
    if kls[1] is None:  # a new model has nothing to forget
        assert kls[0] is None
    elif with_kl:
        assert kls[0] == pytest.approx(kls[1], rel=10 * tolerance.updates, abs=tolerance.metrics / 100)


def named(*layouts):
    names = {"ddp": DDP, "fsdp": FSDP, "offload": OFFLOAD, "tensor": TENSOR, "pipeline": PIPELINE}
    return [pytest.param(names[name], id=name) for name in layouts]
