import pytest

import truetune
from tests.helpers.datakit import assistant, encoder_for, stock_tokenizer, system, user
from tests.helpers.notices import said_notices
from tests.helpers.tiny import read_jsonl, write_jsonl
from truetune.core.prompting import Prompting
from truetune.data.prompt_rows import given_prompts, read_prompts
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError

ASK, CHAT = [user("red")], [system("be quick"), user("red"), assistant("cat"), user("blue")]


def shown(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize(
    ("row", "messages", "reference"),
    [
        ({"prompt": "red"}, ASK, None),
        ({"prompt": "red", "answer": [1, 2], "label": "easy", "input": [3], "text": "x"}, ASK, "[1, 2]"),
        ({"prompt": "red", "completion": "dog", "label": False}, ASK, None),
        ({"Question": "red", "answer": "#### 42"}, ASK, "#### 42"),
        ({"problem": "red", "solution": "long", "answer": 7}, ASK, "7"),
        ({"instruction": "red", "input": "cat", "output": "dog"}, [user("red\n\ncat")], "dog"),
        ({"prompt": CHAT, "completion": [assistant("dog")]}, CHAT, "dog"),
        ({"messages": [*CHAT, assistant("dog")], "prompt": "red"}, CHAT, "dog"),
        ({"messages": [*ASK, assistant("dog")], "prompt": CHAT, "solution": "3"}, CHAT, "3"),
        ({"conversations": [{"from": "human", "value": "red"}, {"from": "gpt", "value": "dog"}]}, ASK, "dog"),
        ({"chosen": [*ASK, assistant("dog")], "rejected": [*ASK, assistant("cat")]}, ASK, "dog"),
        ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {}}, CHAT, "4"),
        ({"messages": CHAT, "reference_answer": {"ok": True}}, CHAT, '{"ok": true}'),
    ],
)
def test_a_rows_prompt_is_what_the_template_shows(tokenizer, row, messages, reference):
    (read,) = given_prompts(RowEncoder(Prompting(tokenizer)), [row])
    assert (read.ids, read.reference, read.columns) == (shown(tokenizer, messages), reference, row)


def test_prompts_need_not_be_rows(tokenizer):
    masked = {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, 6, -100, 8, 9]}
    rows = given_prompts(RowEncoder(Prompting(tokenizer)), ["red", CHAT, [5, 6], masked, {"text": "red"}])
    assert [row.prompt for row in rows] == ["red", CHAT, [5, 6], [5, 6, 7], "red"]
    assert [rows[0].ids, rows[4].ids] == [shown(tokenizer, ASK), tokenizer.encode("red")]


@pytest.mark.parametrize(
    ("name", "stops"), [("gemma", {"<end_of_turn>"}), ("glm4moe", {"<|user|>", "<|observation|>"})]
)
def test_the_templates_end_of_a_turn_stops(name, stops):
    tokenizer = stock_tokenizer(name)
    assert set(tokenizer.convert_ids_to_tokens(RowEncoder(Prompting(tokenizer)).stop_token_ids)) == stops


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"id": 1}, "no prompt"),
        ({"prompt": " "}, "empty"),
        ({"messages": [assistant("cat")]}, "nothing precedes"),
        ({"prompt": [*ASK, assistant("c")]}, "cannot be continued"),
        ({"input_ids": [999]}, "outside the vocabulary"),
        ({"prompt": "red " * 40}, "context is 32"),
    ],
)
def test_a_bad_row_is_named_or_skipped(tokenizer, tmp_path, row, cause):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "red"}, row, {"prompt": "blue"}])
    encoder = encoder_for(file, tokenizer, context=32)
    with pytest.raises(InputError, match=f"rows.jsonl line 2: .*{cause}"):
        read_prompts(encoder, encoder.config.data)
    with said_notices() as notices:
        rows = read_prompts(encoder.with_config(bad_rows="skip"), encoder.config.data)
    assert [row.number for row in rows] == [1, 3] and cause in notices[0]


def test_columns_name_the_prompt_and_its_answer(tokenizer):
    encoder = encoder_for(
        [{"q": "red", "a": 3.5, "prompt": "x"}], tokenizer, columns={"prompt": "q", "completion": "a"}
    )
    (row,) = read_prompts(encoder, encoder.config.data)
    assert (row.prompt, row.reference) == ("red", "3.5")


def test_system_prompt_reaches_prompts_that_are_not_rows(tokenizer):
    rows = given_prompts(RowEncoder(Prompting(tokenizer, system_prompt="be quick")), ["red", ASK, {"prompt": "red"}])
    assert [row.ids for row in rows] == [shown(tokenizer, CHAT[:2])] * 3


def test_the_data_controls_reach_generate_and_grpo(tiny_llama, tmp_path):
    rows = [{"topic": word, "answer": "red"} for word in ("cat", "dog", "bird", "hill", "stone")]
    settings = {"model": tiny_llama, "data": write_jsonl(tmp_path / "rows.jsonl", rows), "max_completion_length": 2}
    settings |= {"dataset_split": "train[1:]", "max_samples": 2, "prompt_format": "a {topic}", "system_prompt": "big"}
    chats = [
        [{"role": "system", "content": "big"}, {"role": "user", "content": f"a {word}"}] for word in ("dog", "bird")
    ]
    expected = truetune.Trainer(model=tiny_llama).sample(chats, temperature=0, max_completion_length=2)
    found = truetune.generate(**settings)
    assert [line["completion_ids"] for line in found] == [line["completion_ids"] for line in expected]
    run = truetune.train(**settings, reward_funcs="exact_match", num_generations=2, output_dir=tmp_path / "run")
    asked = {tuple(line["prompt_ids"]) for line in read_jsonl(run.output_dir / "rollouts.jsonl")}
    assert asked == {tuple(line["prompt_ids"]) for line in expected}


def test_a_choice_among_columns_is_stated(tokenizer):
    with said_notices() as notices:
        given_prompts(RowEncoder(Prompting(tokenizer)), [{"prompt": ASK, "messages": CHAT, "context": "cat"}])
    assert "from `prompt`, and not from `messages`" in str(notices) and "`context` joins the prompt" in str(notices)


@pytest.mark.parametrize(
    ("name", "stops"), [("gptoss", {"<|return|>", "<|call|>"}), ("deepseek_r1_distill", {"<｜end▁of▁sentence｜>"})]
)
def test_a_tool_call_may_end_in_a_stop_token_of_its_own(name, stops):
    tokenizer = stock_tokenizer(name)
    assert {*tokenizer.convert_ids_to_tokens(RowEncoder(Prompting(tokenizer)).stop_token_ids)} == stops
