"""Every stock template in TRL, against the tokenizer's own `apply_chat_template`."""

import functools

import pytest

from tests.helpers.datakit import (
    STOCK_TEMPLATES,
    VISION_TEMPLATES,
    answers,
    assistant,
    encoder_for,
    stock_tokenizer,
    system,
    user,
)
from tests.helpers.datakit import prepared as prepare_rows
from truetune.core.tree import TokenPath, Tree
from truetune.data.inspection import inspect_data

TOOL = {
    "type": "function",
    "function": {
        "name": "weigh",
        "description": "Weighs a thing",
        "parameters": {"type": "object", "properties": {"thing": {"type": "string", "description": "What"}}},
    },
}
CALL = {"id": "abc123def", "type": "function", "function": {"name": "weigh", "arguments": {"thing": "PEBBLE"}}}
CHATS = {
    "turns": [user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2"), user("ASK3"), assistant("SAY3")],
    "system": [system("RULE"), user("ASK1"), assistant("SAY1"), user("ASK2"), assistant("SAY2")],
    "reasoning": [
        user("ASK1"),
        assistant("SAY1", reasoning_content="MUSE1"),
        user("ASK2"),
        assistant("SAY2", reasoning_content="MUSE2"),
    ],
    "tools": [
        user("ASK1"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "tool_call_id": "abc123def", "name": "weigh", "content": "GRAMS"},
        assistant("SAY2"),
    ],
}


def tools_of(case):
    return [TOOL] if case == "tools" else None


def shown(name, tokenizer, messages, tools, prompt):
    # Newer transformers gives a template this name for the reasoning by itself.
    messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    if name in VISION_TEMPLATES:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=prompt, return_dict=False)


def words_of(message):
    return [word for word in (message["content"], message.get("reasoning_content")) if word] or ["PEBBLE"]


def loses_something(name, tokenizer, case):
    """Whether the template refuses the chat, or leaves a word of it out of a prompt and its answer."""
    for at, message in enumerate(CHATS[case]):
        if message["role"] == "assistant":
            try:
                prompt = tokenizer.decode(shown(name, tokenizer, CHATS[case][:at], tools_of(case), True))
                whole = tokenizer.decode(shown(name, tokenizer, CHATS[case][: at + 1], tools_of(case), False))
            except Exception:
                return True
            context = [m["content"] for m in CHATS[case][:at]] + ["Weighs a thing"] * (case == "tools")
            if not all(word in prompt for word in context) or not all(word in whole for word in words_of(message)):
                return True
            if "reasoning_content" in message and not whole.startswith(prompt.removesuffix("<think>\n")):
                return True  # the prompt has closed the reasoning
    return False


@pytest.mark.parametrize("name", STOCK_TEMPLATES)
def test_each_answer_is_trained_once_after_what_inference_shows(name):
    tokenizer = stock_tokenizer(name)
    template = tokenizer.chat_template
    rows = [{"messages": messages, "tools": tools_of(case)} for case, messages in CHATS.items()]
    records = inspect_data(encoder_for(rows, tokenizer)).records()
    assert tokenizer.chat_template == template
    for (case, messages), record in zip(CHATS.items(), records, strict=True):
        if record["dropped"]:
            assert case != "turns" and loses_something(name, tokenizer, case), (case, record["dropped"])
            assert "--chat_template" in record["dropped"]
            continue
        found = answers(Tree(tuple(TokenPath.of(s["input_ids"], s["trained"]) for s in record["sequences"])))
        places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(found) == len(places), case
        for at, (context, answer) in zip(places, sorted(found, key=lambda pair: len(pair[0])), strict=True):
            assert context == shown(name, tokenizer, messages[:at], tools_of(case), True), case
            text = tokenizer.decode(answer)
            assert all(text.count(word) == 1 for word in words_of(messages[at])), (case, text)
            assert not any(word in text for word in ("ASK", "RULE", "GRAMS")), (case, text)
            assert answer[-1] in tokenizer.added_tokens_decoder, (case, text)
            assert all(message["content"] in tokenizer.decode(context) for message in messages[:at]), case
            whole = shown(name, tokenizer, messages[: at + 1], tools_of(case), False)
            if whole[: len(context)] == context and "</think>" not in text:
                assert (context + answer)[: len(whole)] == whole[: len(context + answer)], (case, text)


@functools.cache
def first_answer(name, case="turns"):
    tokenizer = stock_tokenizer(name)
    data, _ = prepare_rows([{"messages": CHATS[case], "tools": tools_of(case)}], tokenizer)
    return tokenizer.decode(answers(data.train[0])[0][1]), {tokenizer.decode(token) for token in data.stop_token_ids}


@pytest.mark.parametrize(
    ("name", "text", "stop"),
    [
        ("gemma", "SAY1<end_of_turn>", "<end_of_turn>"),
        ("llama3", "SAY1<|eot_id|>", "<|eot_id|>"),
        ("phi3", "SAY1<|end|>", "<|end|>"),
        ("cohere2", "SAY1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"),
        ("glm4moe", "\n<think></think>\nSAY1<|user|>", "<|user|>"),
        ("glm4_7", "</think>SAY1<|user|>", "<|user|>"),
        ("gptoss", "<|channel|>final<|message|>SAY1<|return|>", "<|return|>"),
        ("mistral_v3", "SAY1<eos>", "<eos>"),
        ("deepseek_r1_distill", "\n</think>\n\nSAY1<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    ],
)
def test_the_token_that_ends_the_turn_is_trained_and_is_a_stop_token(name, text, stop):
    assert first_answer(name) == (text, {stop})


def test_a_tool_call_ends_in_the_marker_of_the_role_that_answers_it():
    text, stops = first_answer("glm4moe", "tools")
    assert text.endswith("</tool_call><|observation|>")
    assert stops == {"<|observation|>", "<|user|>"}


def test_reasoning_is_written_into_the_block_that_the_prompt_opens():
    assert first_answer("deepseek_r1_distill", "reasoning")[0] == "MUSE1\n</think>\n\nSAY1<｜end▁of▁sentence｜>"
