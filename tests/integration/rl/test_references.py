"""Where a row's reference comes from, and the check that the built-in rewards make of it before they teach."""

import pytest

import truetune
from tests.helpers.rollouts import SMALL, rollouts, scripted
from tests.helpers.tiny import make_tokenizer
from truetune.core.prompting import Prompting
from truetune.data.prompt_rows import given_prompts
from truetune.data.row_encoder import RowEncoder
from truetune.rl.rewards import reference_check
from truetune.rl.rewards.functions import RewardFunction
from truetune.rl.rewards.reference_check import check_built_in_rewards


def read(*columns):
    return given_prompts(RowEncoder(Prompting(make_tokenizer())), [{"prompt": "cat"} | each for each in columns])


def verl(truth):
    return {"reward_model": {"style": "rule", "ground_truth": truth}}


@pytest.mark.parametrize(
    ("columns", "accepted"),
    [
        (verl(["Oslo"]), ("Oslo",)),
        (verl({"target": ["Oslo", "Christiania"]}), ("Oslo", "Christiania")),
        (verl({"target": "Oslo"}), ("Oslo",)),
        (verl([42, 42.5]), ("42", "42.5")),
        (verl({"target": 24, "numbers": [4, 6]}), ('{"target": 24, "numbers": [4, 6]}',)),
        ({"answers": {"text": ["Oslo"], "answer_start": [3]}}, ("Oslo",)),
        ({"answer": {"value": "Oslo", "aliases": ["Christiania"], "type": "city"}}, ("Oslo", "Christiania")),
        ({"answer": ["Oslo", " ", None]}, ("Oslo",)),
        ({"answer": [3, 1, 2]}, ("[3, 1, 2]",)),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": ["a", "b"]}, ("a", "b", '["a", "b"]')),
        ({"answer": 12.0}, ("12.0", "12")),
        ({"answer": float("nan")}, ()),
        ({"answer": 0}, ("0",)),
        ({"label": 0}, ("0",)),
        ({"gold": "Oslo"}, ("Oslo",)),
        ({"completion": "Oslo", "label": "city"}, ("Oslo",)),
        ({"label": True}, ()),
        ({"answer": " \n"}, ()),
        (verl([]), ()),
    ],
)
def test_the_answers_that_count(columns, accepted):
    (row,) = read(columns)
    assert row.accepted_answers == accepted
    assert (row.reference is None) == (not accepted)


def test_any_listed_answer_is_rewarded_and_a_blank_reference_rewards_nothing(tiny_llama, tmp_path, monkeypatch):
    scripted(monkeypatch, lambda _, index: [*make_tokenizer().encode(["Christiania", ""][index]), 2])
    rows = [{"prompt": "cat"} | verl({"target": ["Oslo", "Christiania"]}), {"prompt": "dog"} | verl("")]
    settings = SMALL | {"batch_size": 2, "num_generations": 2, "max_completion_length": 20}
    truetune.train(model=tiny_llama, data=rows, output_dir=tmp_path, reward_funcs="exact_match", **settings)
    assert [line["reward"] for line in rollouts(tmp_path)] == [1, 0, None, None]
    assert "blank or missing in 1 of 2 rows" in (tmp_path / "state.json").read_text()


def test_the_way_to_a_column_of_another_name_works(tiny_llama):
    settings = {"model": tiny_llama, "data": [{"prompt": "cat", "truth": "4"}], "reward_funcs": "exact_match"}
    with pytest.raises(truetune.InputError, match=r"columns.*answer=NAME"):
        truetune.inspect(**settings)
    assert truetune.inspect(**settings, columns={"answer": "truth"}).summary.kept == 1


def test_inspect_names_the_rows_that_a_reward_cannot_judge(tiny_llama):
    answers = ["4", "4.0", r"50\%", "50", "see the diagram below", "", r"2\sqrt{5} \text{ inches}"]
    rows = [{"prompt": f"cat {at}", "answer": answer} for at, answer in enumerate(answers)]
    inspection = truetune.inspect(model=tiny_llama, data=rows, reward_funcs=["math", r"regex:\d*"])
    findings = list(map(str, inspection.notices))
    expected = [
        ("blank or missing in 1 of 7", "line 6"),
        ("In 1 of 6 rows checked, the reward math gives 1 to another row's reference", "line 3"),
        ("In 1 of 6 rows checked, the reward math does not give 1 to the reference itself", "line 5"),
        ("regex gives 1 to an empty reply", ""),
    ]
    for finding, (words, place) in zip(findings, expected, strict=True):
        assert words in finding and place in finding


def test_the_check_is_bounded_and_sees_a_reward_for_nothing(monkeypatch):
    monkeypatch.setattr(reference_check, "MOST_REFERENCES", 10)
    asked = []

    def generous(completions, reference):
        asked.append(reference[0])
        return [1] * len(completions)

    rows = read(*({"answer": number} for number in range(100)))
    found = check_built_in_rewards([RewardFunction("generous", generous, is_built_in=True)], rows)
    assert asked == [(str(number),) for number in range(0, 100, 10)]
    assert [each.code for each in found] == ["reference_matches_nothing", "reference_matches_another"]
