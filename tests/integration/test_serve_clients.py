"""What ordinary clients ask of `truetune serve`, against the model's own forward and `generate`."""

import base64
import enum
import io
import re

import openai
import pydantic
import pytest
import torch

from tests.helpers.datakit import assistant, user
from tests.helpers.tiny import make_model
from tests.helpers.vision import picture, save_vision_model
from tests.integration.test_serve import ASK, chat, client, script, serving, streamed  # noqa: F401
from truetune.chat import Chat
from truetune.inference import draw

# ruff: noqa: F811
TEXT = {"model": "tiny", "prompt": "the red cat"}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Bird(pydantic.BaseModel):
    colour: Colour
    legs: int = pydantic.Field(ge=0, le=2)
    sings: bool | None


def log_probs(chat, ids):
    with torch.no_grad():
        return chat.model(torch.tensor([ids])).logits[0].log_softmax(1)


def written(client, **fields):
    answer = client.completions.create(**TEXT, extra_body={"temperature": 0, "return_token_ids": True} | fields)
    return answer.choices[0]


def test_parse_gets_its_schema_from_a_model_that_knows_no_json(client):
    answer = client.chat.completions.parse(**ASK, response_format=Bird, n=4, seed=1, extra_body=NO_THINKING)
    assert all(isinstance(choice.message.parsed, Bird) for choice in answer.choices)
    assert len({choice.message.content for choice in answer.choices}) > 1
    cut = streamed(client, response_format={"type": "json_object"}, max_tokens=1, extra_body=NO_THINKING)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("{", "length")


def test_forced_tool_calls(client):
    tools = [openai.pydantic_function_tool(Bird), openai.pydantic_function_tool(Bird, name="Other")]
    request = ASK | {"tools": tools, "seed": 2, "n": 3, "extra_body": NO_THINKING}
    named = client.chat.completions.parse(**request, tool_choice={"type": "function", "function": {"name": "Other"}})
    one = client.chat.completions.parse(**request, tool_choice="required", parallel_tool_calls=False)
    for choice in (*named.choices, *one.choices):
        (call,) = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Bird)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert {choice.message.tool_calls[0].function.name for choice in named.choices} == {"Other"}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{2}/é"}, r"\d\d/é"),
        ({"structured_outputs": {"choice": ["big", "big bird"]}}, "big( bird)?"),
        ({"guided_grammar": 'root ::= "x" [a-c]'}, "x[a-c]"),
        ({"guided_json": '{"enum": [7]}'}, "7"),
    ],
)
def test_vllms_constraints(client, fields, pattern):
    choice = written(client, **fields)
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_log_probs_are_the_models_own_at_any_temperature_and_under_any_constraint(client, chat):
    extra = NO_THINKING | {"return_token_ids": True, "guided_regex": "a€ red", "prompt_logprobs": 1}
    answer = client.chat.completions.create(**ASK, temperature=0.5, logprobs=True, top_logprobs=3, extra_body=extra)
    (choice,) = answer.choices
    prompt = answer.prompt_token_ids
    expected = log_probs(chat, prompt + choice.token_ids)
    for row, token, entry in zip(
        expected[len(prompt) - 1 : -1], choice.token_ids, choice.logprobs.content, strict=True
    ):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == "a€ red<|im_end|>".encode()
    assert answer.prompt_logprobs[0] is None
    for row, token, given in zip(expected, prompt[1:], answer.prompt_logprobs[1:], strict=False):
        assert given.keys() == {str(token), str(int(row.argmax()))}
        assert given[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-4)
        assert given[str(token)]["rank"] == (row >= row[token]).sum()


def test_echo_gives_the_prompt_with_its_log_probs(client, chat):
    ids = chat.tokenizer.encode(TEXT["prompt"])
    expected = log_probs(chat, ids)
    own = [None, *(pytest.approx(expected[at, token].item(), abs=1e-4) for at, token in enumerate(ids[1:]))]
    (alone,) = client.completions.create(**TEXT, echo=True, logprobs=0, max_tokens=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (TEXT["prompt"], own)
    starts = alone.logprobs.text_offset
    assert [
        alone.text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)
    ] == alone.logprobs.tokens
    for count in (1, 3):
        request = TEXT | {"max_tokens": count, "seed": 4}
        (plain,) = client.completions.create(**request).choices
        (echoed,) = client.completions.create(**request, echo=True, logprobs=1).choices
        pieces = [each.choices[0] for each in client.completions.create(**request, echo=True, logprobs=1, stream=True)]
        assert echoed.text == TEXT["prompt"] + plain.text == "".join(piece.text for piece in pieces)
        assert echoed.logprobs.token_logprobs[:-count] == own
        assert echoed.logprobs.text_offset == [at for piece in pieces for at in piece.logprobs.text_offset]


def test_a_long_prompt_is_scored_in_chunks_with_the_models_own_cap(monkeypatch):
    model = make_model("gemma2", head_dim=8, final_logit_softcapping=0.5).eval()
    ids = list(range(10, 21))
    monkeypatch.setattr(draw, "_LOGITS_AT_ONCE", 5 * 384)
    scores, last = draw.score_prompt(model, ids, 0)
    logits = model(torch.tensor([ids])).logits[0]
    expected = logits.log_softmax(1)[range(10), ids[1:]]
    assert [score.log_prob for score in scores] == pytest.approx(expected.tolist(), abs=1e-5)
    torch.testing.assert_close(last, logits[-1])


def test_lm_eval_gets_the_models_log_likelihoods(client, chat, tiny_llama):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    url = f"{client.base_url}completions"
    harness = LocalCompletionsAPI(base_url=url, model="tiny", tokenizer=tiny_llama, tokenizer_backend="huggingface")
    context = chat.tokenizer.encode("the red")
    expected = []
    for ending in (" cat runs", " dog"):
        ids = chat.tokenizer.encode("the red" + ending)
        rows = log_probs(chat, ids)[len(context) - 1 : -1]
        total = rows[range(len(rows)), ids[len(context) :]].sum().item()
        expected.append((pytest.approx(total, abs=1e-4), rows.argmax(1).tolist() == ids[len(context) :]))
    requests = [Instance("loglikelihood", {}, ("the red", ending), 0) for ending in (" cat runs", " dog")]
    assert harness.loglikelihood(requests) == expected
    remote = LocalCompletionsAPI(base_url=url, model="tiny", tokenizer_backend="remote", batch_size=2)
    assert remote.loglikelihood(requests) == expected
    (text,) = harness.generate_until([Instance("generate_until", {}, ("the red cat", {"max_gen_toks": 4}), 0)])
    assert text == written(client, max_tokens=4).text


def test_penalties_and_biases(client, chat):
    ids = chat.tokenizer.encode(TEXT["prompt"])
    penalized = chat.model.generate(torch.tensor([ids]), max_new_tokens=16, repetition_penalty=3.0, pad_token_id=0)
    plain = written(client).token_ids
    assert written(client, repetition_penalty=3).token_ids == penalized[0, len(ids) :].tolist() != plain
    expected = []
    for _ in range(16):
        counts = torch.bincount(torch.tensor(expected, dtype=torch.long), minlength=384)
        scores = log_probs(chat, ids + expected)[-1] - 0.1 * counts - 0.2 * (counts > 0)
        scores[70] += 2
        expected.append(int(scores.argmax()))
    fields = {"frequency_penalty": 0.1, "presence_penalty": 0.2, "logit_bias": {"70": 2}}
    assert written(client, **fields).token_ids == expected != written(client, logit_bias={"70": 2}).token_ids
    assert written(client, temperature=1, min_p=1).token_ids == plain
    assert set(written(client, allowed_token_ids=[40, 41]).token_ids) <= {40, 41}


def test_which_tokens_end_an_answer(client):
    ending = {"logit_bias": {"2": 100}, "max_tokens": 4}
    assert written(client, **ending).token_ids == [2]
    assert written(client, **ending, min_tokens=2).token_ids[2:] == [2]
    assert written(client, **ending, ignore_eos=True).text == "<|im_end|>" * 4
    assert written(client, **ending, ignore_eos=True, skip_special_tokens=True).text == ""
    stopped = written(client, logit_bias={"70": 100}, stop_token_ids=[70])
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([70], "", "stop")


def test_stop_strings_apply_to_the_answer_and_not_to_reasoning(client, script):
    script("<think>\nOne.\n\nTwo.\n</think>\n\nThree.\n\nFour.")
    for extra, content in (({}, "Three."), ({"include_stop_str_in_output": True}, "Three.\n\n")):
        request = {"stop": ["\n\n"], "extra_body": extra}
        for answer in (streamed(client, **request), client.chat.completions.create(**ASK, **request)):
            message = answer.choices[0].message
            assert (message.reasoning_content, message.content) == ("One.\n\nTwo.", content)


def test_an_answer_that_has_begun_is_continued(client, chat, script):
    messages = [user("red cat"), assistant("The colour is")]
    expected = chat.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    steps = script(" red.")
    for extra, content in (({}, " red."), ({"echo": True}, "The colour is red.")):
        request = {"model": "tiny", "messages": messages, "extra_body": extra}
        for answer in (streamed(client, **request), client.chat.completions.create(**request)):
            assert answer.choices[0].message.content == content
    assert steps[0][0] == expected
    client.chat.completions.create(model="tiny", messages=messages, extra_body={"add_generation_prompt": True})
    assert chat.tokenizer.decode(steps[-1][0]).endswith("is<|im_end|>\n<|im_start|>assistant\n")


def test_images_come_as_data_and_never_as_files(tmp_path):
    seeing = Chat(save_vision_model(tmp_path / "model", "idefics3"))
    file = io.BytesIO()
    picture(0).save(file, "PNG")
    (tmp_path / "a.png").write_bytes(file.getvalue())

    def showing(url):
        return [user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "red"}])]

    messages = showing(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    with serving(seeing) as client:
        answer = client.chat.completions.create(model="tiny", messages=messages, temperature=0, max_tokens=6)
        for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                client.chat.completions.create(model="tiny", messages=showing(url))
        coarse = showing(messages[0]["content"][0]["image_url"]["url"])
        coarse[0]["content"][0]["image_url"]["detail"] = "low"
        with pytest.raises(openai.BadRequestError, match="detail cannot be low"):
            client.chat.completions.create(model="tiny", messages=coarse)
    assert answer.choices[0].message.content == seeing.answer(messages, max_new_tokens=6)
    assert answer.usage.prompt_tokens == len(seeing.encode(messages))
