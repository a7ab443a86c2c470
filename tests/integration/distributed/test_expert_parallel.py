"""Expert parallel against one process."""

import pytest

import truetune
from tests.helpers.layout_runs import CONTEXT, EXPERTS, RECOMPUTING, Runs, assert_same_run
from tests.helpers.workers import train_on
from tests.integration.distributed.test_resume import assert_resumed, cut_short

pytestmark = pytest.mark.usefixtures("few_general_prompts")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("experts"))


@pytest.mark.parametrize(
    ("count", "layout", "model", "objective", "more"),
    [
        (2, EXPERTS | RECOMPUTING, "sparse", "sft", {}),
        pytest.param(
            4, EXPERTS | CONTEXT, "sinks", "dpo", {"lora_r": 2, "optim": "muon"}, marks=pytest.mark.on_request
        ),
        (4, EXPERTS | {"expert_parallel_size": 4}, "sparse", "sft", {"lora_r": 2, "load_in_4bit": True}),
    ],
    ids=["full", "context-lora", "one-each-qlora"],
)
def test_the_run_of_one_process(runs, count, layout, model, objective, more):
    if "load_in_4bit" in more:
        pytest.importorskip("bitsandbytes")
    runs.check(count, layout, model, objective, **more)


def test_a_dense_teacher_is_sharded_beside_divided_experts(runs):
    runs.check(2, EXPERTS, "sparse", "distill", teacher_model=runs.model("wide"))


def test_a_run_resumes_into_expert_parallel_and_out_of_it(runs):
    settings = runs.settings("sinks", "sft", save_steps=1, optim="muon")
    whole = truetune.train(**settings)
    divided = train_on(2, **settings | EXPERTS | cut_short(runs, whole))
    for resumed in (divided, truetune.train(**settings | cut_short(runs, divided, 2))):
        assert_resumed(resumed, whole)
        assert_same_run(resumed, whole)
