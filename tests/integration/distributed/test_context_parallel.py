"""Context parallel against one process, whose losses are checked elsewhere against the model's own forward."""

from dataclasses import dataclass

import pytest
import torch
from transformers.models.llama import modeling_llama

import truetune
from tests.helpers.layout_runs import CONTEXT, FSDP, LORA, PIPELINE, RECOMPUTING, TENSOR, Runs
from tests.helpers.tiny import pair_rows
from tests.helpers.workers import on_workers
from truetune.objectives import Loss, Objective

pytestmark = pytest.mark.usefixtures("few_general_prompts")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("context"))


@pytest.mark.parametrize(
    ("count", "layout", "model", "objective", "more"),
    [
        (2, CONTEXT | RECOMPUTING, "llama", "sft", {"neftune_noise_alpha": 5}),
        (4, CONTEXT | FSDP, "fused", "dpo", LORA),
        (3, {"context_parallel_size": 3}, "sinks", "sft", {}),  # the heads do not divide evenly
        (4, CONTEXT | TENSOR, "llama", "sft", {}),
        pytest.param(4, CONTEXT | PIPELINE, "gpt2", "dpo", {}, marks=pytest.mark.on_request),
    ],
    ids=["dropout", "fsdp-window", "sinks-experts", "tensor", "pipeline"],
)
def test_the_run_of_one_process(runs, count, layout, model, objective, more):
    runs.check(count, layout, model, objective, **more)


def test_distillation_and_reward_models(runs):
    runs.check(2, CONTEXT, "llama", "distill", teacher_model=runs.model("wide"))
    rows = {"data": runs.data("dpo", 9, 0), "eval_data": runs.data("dpo", 3, 1)}
    runs.check(2, CONTEXT, "llama", "reward", **rows)


@dataclass(frozen=True, kw_only=True)
class Centred(Objective):
    """Its head gives a row for each target, and reads all the batch's targets."""

    def head(self, step, passes):
        def head(hidden, layer, batch):
            logits = layer.logits(hidden).gather(1, torch.stack([batch.target_tokens, batch.target_slot], 1))
            return logits - logits.mean(0)

        return head

    def loss(self, values, inputs):
        return Loss(inputs.sums(values.prod(1)).square().sum())


def _step_and_memory(model, layout):
    trainer, saved = truetune.Trainer(model=model, precision="fp32", **layout), {}
    trainer.forward_backward(pair_rows(3), loss=Centred())
    line = trainer.optim_step(0.0)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.forward_backward([{"input_ids": [3 + at % 300 for at in range(500)]}])
    return line, sum(saved.values()) - sum(saved.get(weight.data_ptr(), 0) for weight in trainer.model.parameters())


def test_any_head_sees_whole_examples_and_a_rank_keeps_half_the_activations(runs):
    expected, whole = _step_and_memory(runs.model("wide"), {})
    for line, kept in on_workers(2, _step_and_memory, runs.model("wide"), CONTEXT):
        assert line == pytest.approx(expected, rel=1e-4)
        assert 0.4 < kept / whole < 0.6


def _open_a_model_that_numbers_its_own_tokens(model):
    forward = modeling_llama.LlamaModel.forward

    def numbered(self, input_ids, position_ids=None, **rest):
        if position_ids is not None:  # right for any whole batch, since one starts at position 0
            position_ids = (position_ids - position_ids[:, :1]).clamp(min=0)
        return forward(self, input_ids=input_ids, position_ids=position_ids, **rest)

    modeling_llama.LlamaModel.forward = numbered
    truetune.Trainer(model=model, precision="fp32", **CONTEXT)


def test_a_model_that_changes_when_its_tokens_are_divided_is_refused(runs):
    for error in on_workers(2, _open_a_model_that_numbers_its_own_tokens, runs.model("wide")):
        assert "context_parallel_size 2 cannot be used" in str(error) and "outside its attention" in str(error)
