"""Graders and judges in whole runs."""

import json

import pytest

import truetune
from tests.helpers.judges import judge_server, shown
from tests.helpers.rollouts import PROMPTS, SMALL, policy, rollouts  # noqa: F401
from tests.helpers.tiny import save_model, sft_rows, write_jsonl
from truetune.errors import InputError

SOURCE = "def grade(sample, item):\n    return len(sample['output_text']) % item['modulus']"


@pytest.fixture(scope="module")
def judged(policy, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("judged")
    (folder / "rubric.md").write_text("Longer is better.")
    (folder / "grader.json").write_text(json.dumps({"type": "python", "name": "own", "source": SOURCE}))
    with judge_server(lambda body: f"Score: {len(body['messages'][-1]['content'])}") as (url, bodies):
        settings = SMALL | {
            "model": policy,
            "data": write_jsonl(folder / "prompts.jsonl", PROMPTS),
            "reward_funcs": [f"judge:{folder / 'rubric.md'}", folder / "grader.json"],
            "judge_base_url": url,
            "output_dir": folder / "run",
        }
        yield truetune.train(**settings), settings, bodies


def test_both_train_grpo(judged):
    result, _, bodies = judged
    lengths = {len(body["messages"][-1]["content"]) for body in bodies}
    lines = rollouts(result.output_dir)
    assert {line["rewards"]["judge"] for line in lines} == lengths
    for line in lines:
        assert line["rewards"]["own"] == len(line["completion"].strip()) % PROMPTS[line["row"] - 1]["modulus"]
    assert result.metrics[0]["grad_norm"] > 0


def test_a_folder_runs_no_python_grader_and_calls_no_endpoint_unasked(judged):
    result, settings, bodies = judged
    before = len(bodies)
    with pytest.raises(InputError, match="code is not run unasked"):
        truetune.evaluate(result.output_dir)
    saved = result.output_dir / "run.yaml"
    text = saved.read_text()
    saved.write_text(text.replace(f"- {settings['reward_funcs'][1]}\n", ""))
    try:
        with pytest.raises(InputError, match="endpoint is not called unasked"):
            truetune.evaluate(result.output_dir)
    finally:
        saved.write_text(text)
    assert len(bodies) == before


def test_another_rubric_is_another_run(judged):
    result, settings, _ = judged
    (result.output_dir.parent / "rubric.md").write_text("Shorter is better.")
    with pytest.raises(InputError, match="of judge has changed"):
        truetune.train(**settings)


def test_a_local_judge_is_held_to_the_form_of_its_reply(policy, tmp_path):  # noqa: F811
    judge = save_model(tmp_path / "judge", max_position_embeddings=4096)
    asked = [{"role": "user", "content": "{{ sample.output_text }}"}]
    grader = {"type": "label_model", "input": asked, "labels": ["yes", "no"], "passing_labels": ["yes", "no"]}
    (tmp_path / "kind.json").write_text(json.dumps(grader))
    settings = {"reward_funcs": tmp_path / "kind.json", "judge_model": judge, "max_completion_length": 4}
    metrics = truetune.evaluate(model=policy, data=PROMPTS[:2], device="cpu", **settings)
    assert (metrics["eval_reward"], metrics["eval_logged/kind_unread"]) == (1, 0)


def test_a_verdict_and_a_comparison_judge_each_pair_in_both_orders(policy, tmp_path):  # noqa: F811
    def reply(body):
        if "max_tokens" in body:  # asked as the candidate
            return "long " * 40
        if "answer-A" not in body["messages"][-1]["content"]:
            return "0.5"
        return "A" if len(shown(body, "answer-A")) >= len(shown(body, "answer-B")) - 100 else "B"

    (tmp_path / "rubric.md").write_text("Far longer is better.")
    with judge_server(reply) as (url, bodies):
        settings = {"reward_funcs": f"judge:{tmp_path / 'rubric.md'}", "judge_base_url": url, "device": "cpu"}
        settings["max_completion_length"] = 4
        rows = {"data": sft_rows(16, seed=1), "eval_data": sft_rows(8)}
        run = truetune.train(model=policy, objective="sft", **rows, lr=0.1, output_dir=tmp_path / "run", **settings)
        assert any("answer-A" in body["messages"][-1]["content"] for body in bodies)
        compared = truetune.compare(policy, url, data=PROMPTS[:8], **settings)["metrics"]["win_rate"]
    first_place_only = json.loads((run.output_dir / "verdict.json").read_text())["metrics"]["win_rate"]
    assert (first_place_only["candidate"], first_place_only["verdict"]) == (0.5, "unclear")
    assert (compared["baseline"], compared["candidate"], compared["verdict"]) == (0, 1, "better")
