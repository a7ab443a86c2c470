"""Rewards in `truetune eval`, and in the evaluations of any run."""

import json
import math

import pytest
import torch

import truetune
from tests.helpers.oracle import load
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, rollouts
from tests.helpers.tiny import make_model, make_tokenizer, sft_rows, step_lines, write_jsonl
from truetune.cli.main import main

pytest_plugins = ["tests.helpers.rollouts"]


def greedy(folder, prompts):
    model, tokenizer, answers = load(folder), make_tokenizer(), []
    for prompt in prompts:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = torch.tensor([ids["input_ids"]])
        answers.append(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :].tolist())
    return answers


def test_eval_scores_greedy_answers_beside_the_loss(tiny_llama, tmp_path, capsys):
    prompts = [row["prompt"] for row in PROMPTS[:4]]
    texts = make_tokenizer().batch_decode(greedy(tiny_llama, prompts), skip_special_tokens=True)
    rows = [{"question": prompt, "answer": f"So.\n#### {text}"} for prompt, text in zip(prompts, texts, strict=True)]
    data = write_jsonl(tmp_path / "rows.jsonl", [*rows[:3], rows[3] | {"answer": "#### other"}])
    (tmp_path / "mine.py").write_text("def length(completion_ids): return list(map(len, completion_ids))")
    flags = f"--reward_funcs exact_match {tmp_path}/mine.py:length --reward_weights 2,0.5 --max_completion_length 4"
    assert main(["eval", "--model", tiny_llama, "--data", data, *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["eval_rewards/exact_match"], found["eval_rewards/length"], found["eval_reward"]) == (0.75, 4, 3.5)
    assert found["eval_loss"] > 0


def test_a_function_gets_what_trl_would_give_it(policy):
    chat, calls = [{"role": "user", "content": "cat"}], []

    def look(**arguments):
        calls.append(arguments)
        arguments["log_metric"]("seen", 2)
        return torch.ones(len(arguments["prompts"]))

    verl = {"prompt": chat, "reward_model": {"style": "rule", "ground_truth": "4"}, "data_source": "sums"}
    rows = [verl, {"messages": chat, "reference_answer": "4"}, {"prompt": "cat"}]
    settings = {"num_generations": 2, "temperature": 1, "max_completion_length": 3}
    found = truetune.evaluate(model=policy, data=rows, reward_funcs=[look, "exact_match"], **settings)
    assert (found["eval_reward"], found["eval_logged/seen"]) == (1, 2) and "eval_loss" not in found
    (given,) = calls
    assert given["prompts"] == [chat] * 4 + ["cat"] * 2 and given["data_source"] == ["sums"] * 2 + [None] * 4
    assert given["completions"][0][0]["role"] == "assistant" and isinstance(given["completions"][-1], str)
    assert given["trainer_state"].global_step == 0 and "prompt" not in given


def test_a_function_gets_its_strings_and_its_columns_as_the_rows_gave_them(policy, tmp_path):
    def look(prompts, completions, reference):
        seen.extend(zip(prompts, map(type, completions), reference, strict=True))
        return (0 for _ in prompts)

    judge, seen = truetune.Trainer(model=policy, objective="reward").save(tmp_path / "judge"), []
    rows = [{"question": "cat", "reference": [1, 2]}, {"prompt": "dog", "system": "be slow", "reference": 3}]
    settings = {"model": policy, "objective": "grpo", "max_completion_length": 2}
    found = truetune.evaluate(**settings, data=rows, system_prompt="be quick", reward_funcs=[look, judge])
    assert seen == [("cat", str, [1, 2]), ("dog", str, 3)]
    chats = [
        {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": prompt}]}
        for system, prompt in (("be quick", "cat"), ("be slow", "dog"))
    ]
    assert found["eval_reward"] == truetune.evaluate(**settings, data=chats, reward_funcs=judge)["eval_reward"]


@pytest.mark.parametrize(
    ("prompt", "read", "hint"),
    [
        ("cat", lambda completion: completion[0]["content"], "are strings, since the row's prompt is one"),
        ([{"role": "user", "content": "cat"}], lambda completion: completion.strip(), "are lists of messages"),
    ],
)
def test_a_function_for_the_other_form_of_prompt_is_told_so(tiny_llama, prompt, read, hint):
    settings = {"model": tiny_llama, "data": [{"prompt": prompt}], "max_completion_length": 8}
    with pytest.raises(truetune.RunError, match=f"line 1. Its completions {hint}"):
        truetune.evaluate(**settings, reward_funcs=lambda completions: map(read, completions))


def test_a_function_can_log_a_completion_at_a_time(policy, tmp_path):
    def logs(completions, log_extra, log_metric):
        for value in torch.tensor([1, 2, math.inf, -math.inf]):
            log_extra("value", [value])
            log_metric("value", value)
        return [0] * len(completions)

    truetune.train(model=policy, data=PROMPTS[:1], output_dir=tmp_path, reward_funcs=logs, **SMALL)
    assert [line["extra"]["value"] for line in rollouts(tmp_path)] == [1, 2, "inf", "-inf"]
    assert step_lines(tmp_path)[0]["logged/value"] == 1.5


@pytest.mark.parametrize("answer", [None, ["red", "blue"]], ids=str)
def test_an_answer_that_gives_no_loss_does_not_stop_the_rewards(policy, answer, capsys):
    rows = [{"prompt": "cat", "answer": "runs"}, {"prompt": "dog", "answer": answer}]
    settings = {"model": policy, "data": rows, "max_completion_length": 1}
    settings["reward_funcs"] = lambda answer: [each and len(each) for each in answer]
    found = truetune.evaluate(**settings)
    assert found["eval_reward"] == (3 if answer else 4) and "eval_loss" not in found
    assert "there is no loss" in capsys.readouterr().err
    with pytest.raises(truetune.InputError, match="line 2"):
        truetune.evaluate(**settings, objective="sft")


@pytest.mark.parametrize("count", [1, 2], ids=["prompt", "answered"])
def test_a_line_can_be_a_chat_alone(policy, tmp_path, count):
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "runs"}][:count]
    settings = {"model": policy, "data": write_jsonl(tmp_path / "rows.jsonl", [chat]), "max_completion_length": 1}
    assert truetune.evaluate(**settings, reward_funcs=lambda messages: map(len, messages))["eval_reward"] == count


def test_distillation_says_what_prompts_alone_need(policy, capsys):
    settings = {"model": policy, "teacher_model": policy, "data": PROMPTS}
    with pytest.raises(truetune.InputError, match="Or set lmbda=1"):
        truetune.plan(**settings)
    truetune.plan(**settings, lmbda=1, num_generations=4)
    assert "num_generations has no effect" in capsys.readouterr().err


def test_named_sets_have_their_own_rewards(policy):
    sets = {"few": PROMPTS[:1], "more": PROMPTS[1:3]}
    sets = [{"path": rows, "name": name} for name, rows in sets.items()]
    found = truetune.evaluate(
        model=policy, data=PROMPTS, eval_data=sets, reward_funcs=lambda modulus: modulus, max_completion_length=1
    )
    assert (found["eval_few_reward"], found["eval_more_reward"], found["eval_reward"]) == (2, 3.5, 3)


def test_an_sft_run_answers_the_rows_that_it_holds_out(tiny_llama, tmp_path):
    rows, seen = [row | {"id": at} for at, row in enumerate(sft_rows(8), 1)], []
    settings = {"model": tiny_llama, "data": rows, "eval_fraction": 0.25}
    held = [each["row"] for each in truetune.inspect(**settings).records() if each["dropped"]]
    settings |= {"objective": "sft", "max_steps": 2, "eval_steps": 1, "max_completion_length": 2}
    result = truetune.train(**settings, output_dir=tmp_path, reward_funcs=lambda id: seen.append(id) or id)
    assert seen == [held] * 3  # before the first step, for the verdict, and after each
    assert result.eval["eval_reward"] == sum(held) / 2 and "eval_loss" in result.eval


def test_a_student_that_learns_from_prompts_alone_is_scored_on_greedy_answers(policy, tiny_llama, tmp_path):
    held_out, total = ["over the hill", "sings"], lambda completion_ids: list(map(sum, completion_ids))
    settings = {"model": policy, "teacher_model": tiny_llama, "data": PROMPTS[:2], "reward_funcs": total, "lmbda": 1}
    settings |= {"temperature": 5, "max_completion_length": 4, "precision": "fp32"}
    result = truetune.train(**settings, eval_data=[{"prompt": each} for each in held_out], output_dir=tmp_path)
    expected = sum(total(greedy(tmp_path, held_out))) / 2
    assert result.eval["eval_reward"] == truetune.evaluate(tmp_path, reward_funcs=total)["eval_reward"] == expected
    with pytest.raises(truetune.InputError, match="Set eval_data or eval_fraction"):
        truetune.plan(**settings)


def test_grpo_keeps_the_model_with_the_highest_reward(policy, tmp_path):
    settings = SMALL | {"max_steps": 3, "eval_steps": 1, "load_best_model_at_end": True, "max_completion_length": 4}

    def peaked(trainer_state):
        return [-abs(trainer_state.global_step - 2)] * (2 if asked[-1] == 2 else 12)

    def counted(completion_ids, **rest):
        asked.append(len(completion_ids))
        return divisible(completion_ids, **rest)

    asked, held_out = [], [{"prompt": "over the hill", "modulus": 2}, {"prompt": "sings", "modulus": 3}]
    result = truetune.train(
        model=policy, data=PROMPTS, eval_data=held_out, output_dir=tmp_path, reward_funcs=[counted, peaked], **settings
    )
    answers = greedy(tmp_path, [row["prompt"] for row in held_out])
    assert result.eval["step"] == 2
    assert result.eval["eval_reward"] == pytest.approx(sum(divisible(answers, [2, 3])) / 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": lambda completions, solution: []}, "needs a column solution, which the data does not have"),
        ({"reward_funcs": lambda prompt, completion: 1}, "takes `prompt`, but it gets a whole batch"),
        ({"reward_funcs": [make_model()]}, "a loaded LlamaForCausalLM cannot be in the list"),
        ({"reward_funcs": "math"}, "math needs answers to compare with"),
        ({"objective": "grpo"}, "grpo needs reward_funcs"),
        ({"reward_funcs": "json", "num_generations": 1}, "at least 2"),
        ({"reward_funcs": "json", "temperature": 0}, "completions that differ"),
        ({"reward_funcs": "json", "tensor_parallel_size": 2, "gpu": "h100"}, "set vllm_server_base_url"),
        ({"reward_funcs": "json", "objective": "sft", "data": sft_rows(2)}, "Set eval_data or eval_fraction"),
        ({"data": [{"prompt": "a", "chosen": "b", "rejected": "c"}], "beta": 0}, "With dpo, beta should be greater"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(policy, settings, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.plan(**{"model": policy, "data": PROMPTS} | settings)


def test_inspect_shows_the_prompts(policy):
    rows = [{"prompt": "cat"}, {"prompt": "dog " * 600}, {"prompt": "bird"}, {"prompt": "hill"}]
    found = truetune.inspect(model=policy, data=rows, reward_funcs="json", max_length=32, eval_fraction=0.3)
    reasons = [str(record["dropped"]) for record in found.records()]
    assert reasons[1] == "whose prompt fills max_length 32" and reasons.count("held out for evaluation") == 1
    ((text, trained),) = found.examples(1)[0][1][0]
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\n") and not trained
    assert "Dropped 1 row" in found.problems()[0]


def test_plan_counts_the_sampler_and_the_reference_model(policy):
    settings = {"model": policy, "data": PROMPTS, "reward_funcs": "json", "batch_size": 2, "device": "cpu"}
    few, many = (truetune.plan(**settings, num_generations=count, precision="fp32") for count in (2, 10))
    cache = 2 * 8 * 512 * 2 * (2 * 16) * 4  # more completions, their tokens, layers, keys and values, bytes
    assert cache <= many.parts["sampler"] - few.parts["sampler"] < 1.1 * cache
    assert truetune.plan(**settings, beta=0.1, precision="fp32").parts["reference model"] == 4 * few.parameters
    assert "reference model" not in truetune.plan(**settings, beta=0.1, lora_r=2).parts
