"""Collapsed answers, the KL and near copies."""

import json
import random

import pytest
import torch

from truetune.evaluation import near_copies
from truetune.evaluation.general import PROMPTS, GeneralResults, WrittenAnswer, collapse, compare_general, divergence
from truetune.evaluation.near_copies import find_near_copies

RIGHT = WrittenAnswer("2 + 2 is 4.", 8, finished=True)
SYSTEM = "system\nYou are a helpful assistant who routes each ticket to the right team, and never guesses.\nuser\n"


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (WrittenAnswer("Arr, matey! That be four.", 9, True), None),
        (WrittenAnswer(" ", 2, True), "empty"),
        (WrittenAnswer("2 + 2", 4, True), "cut"),
        (WrittenAnswer("billing", 2, True), "wrong"),
        (WrittenAnswer("It is " + "four and " * 9, 32, False), "repeating"),
        (WrittenAnswer("4. Next, what is the sum of three and five? Nobody knows, but", 32, False), "no_stop"),
    ],
)
def test_a_collapse_is_named(after, kind):
    assert collapse(PROMPTS[0], RIGHT, after) == kind
    assert collapse(PROMPTS[0], after, after) is None  # the baseline's own faults are no forgetting
    assert collapse(PROMPTS[0], WrittenAnswer("(" * 32, 32, False), after) is None


def test_forgetting_is_flagged_by_answers_or_by_the_kl():
    def results(answer, kl=None):
        return GeneralResults(32, {each.question: WrittenAnswer(answer(each), 8, True) for each in PROMPTS}, kl=kl)

    knows = results(lambda each: each.answer)
    assert compare_general(knows, results(lambda each: each.answer, kl=0.3))["forgot"] is False
    assert compare_general(knows, results(lambda each: each.answer, kl=6.0))["forgot"] is True
    assert len(compare_general(knows, results(lambda _: "billing", kl=0.3))["collapsed"]) == len(PROMPTS)
    assert compare_general(knows, results(lambda _: "billing", kl=0.3))["forgot"] is True
    cut = GeneralResults(32, {each.question: WrittenAnswer("The", 1, False, out_of_time=True) for each in PROMPTS})
    assert compare_general(cut, results(lambda _: "billing", kl=0.3))["answered"] == 0
    learned = compare_general(results(lambda _: "???"), results(lambda each: each.answer, kl=6.0))
    assert (learned["forgot"], learned["baseline_missed_most"]) == (False, True)


@pytest.mark.parametrize("running_on", range(len(PROMPTS) + 1))
def test_a_lack_of_time_never_turns_the_flag(running_on):
    def results(of_those_that_run_on):
        answers = {each.question: WrittenAnswer(each.answer, 8, True) for each in PROMPTS}
        for each in PROMPTS[:running_on]:
            answers[each.question] = WrittenAnswer(each.answer, *of_those_that_run_on)
        return GeneralResults(32, answers, kl=0.3)

    whole = compare_general(results((8, True)), results((32, False)))
    hurried = compare_general(results((8, True)), results((20, False, True)))
    assert whole["forgot"] is (running_on >= 3)
    assert (hurried.get("forgot"), hurried["answered"]) == (None if whole["forgot"] else False, 10 - running_on)


def test_the_kl_is_torchs_and_a_lower_bound_on_fewer_tokens():
    ours, theirs = (3 * torch.randn(2, 50, generator=torch.Generator().manual_seed(0))).double().log_softmax(1)
    exact = float(torch.nn.functional.kl_div(theirs, ours, log_target=True, reduction="sum"))
    assert divergence(ours.tolist(), theirs.tolist()) == pytest.approx(exact)
    top = ours.topk(32).indices
    assert 0.98 * exact < divergence(ours[top].tolist(), theirs[top].tolist()) <= exact


def tickets(count, seed):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(14)) for _ in range(count)]


def test_near_copies_are_found_and_a_shared_system_prompt_makes_none():
    training = tickets(300, 0)
    held_out = {f"new {at}": text[:20] for at, text in enumerate(tickets(40, 1))}
    held_out["same"] = training[299]
    held_out["shouted"] = training[5].upper() + "!!"
    held_out["one word"] = training[200].replace(training[200].split()[7], "changed")
    held_out["half"] = training[9][:45] + tickets(1, 2)[0][:50]
    texts = [SYSTEM + text for text in [*training, "hi"]]
    found = find_near_copies({origin: SYSTEM + text for origin, text in held_out.items()}, texts)
    assert (found.origins, found.training_rows, found.complete) == (["same", "shouted", "one word"], 301, True)


def test_a_search_that_is_stopped_says_so():
    found = find_near_copies({"row": "anything"}, tickets(300, 0), should_stop=lambda: True)
    assert (found.training_rows, found.complete) == (128, False)


def test_rows_are_not_compared_pair_by_pair(monkeypatch):
    compared = []
    similarity = near_copies._similarity
    monkeypatch.setattr(near_copies, "_similarity", lambda *both: compared.append(1) or similarity(*both))
    training = tickets(400, 0)
    assert len(find_near_copies(dict(enumerate(tickets(390, 1) + training[:10])), training).origins) == 10
    assert len(compared) < 20


def test_real_questions_are_copies_only_where_they_are_planted(shared_data):
    def rows(name, count):
        return [" ".join(json.loads(line).values()) for line in (shared_data / name).read_text().splitlines()[:count]]

    training = rows("gsm8k_train.jsonl", 500)
    held_out = dict(enumerate(rows("gsm8k_test.jsonl", 100)))
    planted = {100 + at: text.replace("How many", "What number of") for at, text in enumerate(training[::25])}
    assert find_near_copies(held_out | planted, training).origins == list(planted)
