"""The Modelfile in the real Ollama: real families' templates, with tools and reasoning, against transformers."""

import random
from datetime import datetime

import pytest

import truetune
from tests.helpers.gguf_models import gemma_tokenizer, greedy, real_template, saved_family
from tests.helpers.local_servers import llama_server, ollama_server
from tests.helpers.notices import said_notices
from tests.helpers.tiny import WORDS, make_tokenizer, save_model
from truetune.exporting.gguf_file.ollama import modelfile

TEXTS = ["red cat", ' a "b" <c> & {{ .D }}, e: [f]\n', "café 漢字\\u003c\n\nend", "7"]
WEATHER = {
    "name": "weather",
    "description": 'Is it < 0 & "wet"? Ask, here: {café}',
    "parameters": {
        "type": "object",
        "properties": {
            "where": {"type": "string", "description": "A city"},
            "days": {"type": "array", "items": {"type": "integer"}},
            "unit": {"type": "string", "enum": ["C", "F"]},
        },
        "required": ["where", "days"],
    },
}
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def plain_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    model = save_model(folder / "model", max_position_embeddings=8192)
    return truetune.export(model, folder / "out", "gguf").path


def random_chat(rng, with_tools, most_calls):
    messages = [{"role": "system", "content": rng.choice(TEXTS)}] * rng.randint(0, 1)
    for turns_left in range(rng.randint(0, 2), -1, -1):
        messages.append({"role": "user", "content": rng.choice(TEXTS)})
        for _ in range(rng.randint(0, 2) * with_tools):
            arguments = {"where": rng.choice(TEXTS), "days": [1, 2], "unit": "C"}
            choices = [{"name": "weather", "arguments": arguments}, {"name": "clock", "arguments": {}}]
            calls = [{"type": "function", "function": rng.choice(choices)} for _ in range(rng.randint(1, most_calls))]
            messages.append(random_answer(rng, ["", "I look"]) | {"tool_calls": calls})
            messages += [{"role": "tool", "content": rng.choice(TEXTS)} for _ in calls]
        if turns_left:
            messages.append(random_answer(rng, TEXTS))
    return messages


def random_answer(rng, texts):
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), "so, red\n") if rng.random() < 0.5 else {}
    return {"role": "assistant", "content": rng.choice(texts), **reasoning}


def rendered(call, name, messages, **body):
    reply = call("/api/chat", model=name, messages=messages, stream=False, _debug_render_only=True, **body)
    return reply["_debug_info"]["rendered_template"]


@pytest.mark.parametrize(
    ("name", "capabilities"),
    [
        pytest.param("qwen2_5", {"tools"}, marks=pytest.mark.on_request),
        ("qwen3", {"tools", "thinking"}),
        ("qwen3_5_think", {"tools", "thinking"}),
        pytest.param("qwen3_5_nothink", {"tools"}, marks=pytest.mark.on_request),
        ("llama3_2", {"tools"}),
        pytest.param("chatml", {"tools"}, marks=pytest.mark.on_request),
        ("smollm2", set()),
    ],
)
def test_ollama_lays_out_random_chats_as_the_trained_template_does(ollama, plain_gguf, name, capabilities):
    create, call = ollama
    tokenizer = make_tokenizer()
    tokenizer.chat_template = real_template(name)
    with said_notices() as notices:
        (plain_gguf / name).write_text(modelfile("model-f16.gguf", tokenizer, [2], chat=True, bos_is_added=False))
    assert not notices and datetime.now().strftime("%b %Y") not in (plain_gguf / name).read_text()
    create(name, plain_gguf, name)
    assert set(call("/api/show", model=name)["capabilities"]) == {"completion", *capabilities}
    rng = random.Random(0)
    for _ in range(20):
        tools = TOOLS[: rng.randint(0, 2)] if "tools" in capabilities else []
        messages = random_chat(rng, bool(tools), most_calls=1 if name == "llama3_2" else 2)
        if name == "chatml":  # it prints the white space around reasoning as it comes
            messages = [
                message | dict.fromkeys(message.keys() & {"thinking", "reasoning_content"}, "so")
                for message in messages
            ]
        is_off = "thinking" in capabilities and rng.random() < 0.3
        options = {"enable_thinking": False} if is_off else {}
        expected = tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **options
        )
        assert rendered(call, name, messages, tools=tools, think=False if is_off else None) == expected


def test_tools_that_ollama_could_not_read_are_left_out_and_said():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = real_template("glm4moe")
    with said_notices() as notices:
        text = modelfile("model.gguf", tokenizer, [2], chat=True, bos_is_added=False)
    assert any("tools in a form" in notice for notice in notices)
    assert "TEMPLATE" in text and ".Tools" not in text


def test_a_run_without_reasoning_is_served_without_it(ollama, tmp_path):
    create, call = ollama
    (tmp_path / "qwen3.jinja").write_text(real_template("qwen3"))
    settings = {"chat_template": tmp_path / "qwen3.jinja", "chat_template_kwargs": {"enable_thinking": False}}
    trainer = truetune.Trainer(
        model=save_model(tmp_path / "base"), lora_r=2, device="cpu", fast_paths=False, **settings
    )
    out = truetune.export(trainer.save(tmp_path / "run"), tmp_path / "out", "gguf").path
    question = [{"role": "user", "content": "red"}]
    expected = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    create("quiet", out)
    assert rendered(call, "quiet", question) == expected
    with llama_server(out / "model-f16.gguf") as llama:
        assert llama("/apply-template", messages=question)["prompt"] == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_ollamas_own_engine_runs_the_new_families(ollama, tmp_path, family):
    create, call = ollama
    tokenizer = None
    changes = {}
    if family == "gemma4_text":
        tokenizer = gemma_tokenizer(bos="<bos>", turn=("<|turn>", "<turn|>"))
        tokenizer.chat_template = real_template("gemma4")
        changes = {"sliding_window": 64, "top_k_experts": 4}  # Ollama differs past the window; no near ties
    model, tokenizer = saved_family(tmp_path, family, tokenizer, **changes)
    create(family, truetune.export(tmp_path / "model", tmp_path / "out", "gguf").path)
    for word in WORDS:  # Ollama gives no log-probs for a part of a character
        messages = [{"role": "system", "content": "be quick"}, {"role": "user", "content": f"the {word}"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if tokenizer.decode(greedy(model, prompt, 1)[0]).strip(" ").isalpha():
            break
    options = {"temperature": 0, "num_predict": 1, "num_thread": 1}
    reply = call(
        "/api/chat", model=family, messages=messages, stream=False, options=options, logprobs=True, top_logprobs=5
    )
    assert reply["prompt_eval_count"] == len(prompt)
    found = [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(greedy(model, prompt, 1)[1][0].topk(5).values.tolist(), abs=0.03)
