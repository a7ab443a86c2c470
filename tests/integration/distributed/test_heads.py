"""Objectives with heads of their own, on two ranks and after a resume, beside an unbroken run on one process."""

import pytest

import truetune
from tests.helpers.layout_runs import CONTEXT, DDP, FSDP, PIPELINE, Runs, assert_same_run
from tests.helpers.tiny import pair_rows, write_jsonl
from tests.helpers.workers import train_on

pytestmark = pytest.mark.usefixtures("few_general_prompts")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("heads"))


def stop(line):
    assert line["step"] < 2, "stopped"


@pytest.mark.parametrize(
    ("objective", "layout", "more"),
    [
        pytest.param("reward", DDP, {}, marks=pytest.mark.on_request),
        ("reward", FSDP, {"lora_r": 4}),
        ("reward", PIPELINE, {}),
        ("distill", DDP, {"teacher_top_k": 8}),
        ("distill", FSDP, {"beta": 0.5, "lmbda": 0.5, "max_completion_length": 5}),
        ("distill", PIPELINE, {}),
        ("sft", FSDP, {"loss_type": "eaft"}),
        ("sft", CONTEXT, {"loss_type": "eaft"}),
        pytest.param("sft", PIPELINE, {"loss_type": "eaft"}, marks=pytest.mark.on_request),
    ],
    ids=str,
)
def test_a_run_that_resumes_on_two_ranks_is_the_same(runs, objective, layout, more):
    if objective == "reward":
        pairs = write_jsonl(runs.root / "pairs.jsonl", pair_rows(9))
        more = more | {"data": pairs, "eval_data": pairs}
    elif objective == "distill":
        more = more | {"teacher_model": runs.model("wide")}
    settings = runs.settings("llama", objective, **more, save_steps=1)
    with pytest.raises(AssertionError, match="stopped"):
        truetune.train(**settings, callbacks=[stop])
    assert_same_run(train_on(2, **settings | layout), runs.alone("llama", objective, **more))
