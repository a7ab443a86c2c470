"""`truetune serve` on loopback, asked by OpenAI's own client."""

import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import openai
import pytest
import torch

from tests.helpers.datakit import TRL_TEMPLATES, user
from tests.helpers.limits import memory_cap
from truetune.chat import Chat
from truetune.cli.main import main
from truetune.core.prompting import Prompting
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError
from truetune.inference import sampler
from truetune.inference.sampling import Drawn, Key, Prompt, Sampling
from truetune.inference.serving.batcher import Batcher, Job
from truetune.inference.serving.reader import RequestReader
from truetune.inference.serving.server import Server, listen

WEIGH = {"name": "weigh", "description": "Weighs", "parameters": {"type": "object", "properties": {}}}
TOOLS, ASK = [{"type": "function", "function": WEIGH}], {"model": "tiny", "messages": [user("red cat")]}


@contextmanager
def serving(chat, key=None):
    server = Server(chat, "tiny", key, 400, None)
    with listen("127.0.0.1", 0, key) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            options = {"max_retries": 0, "timeout": 60, "http_client": openai.DefaultHttpxClient(trust_env=False)}
            with openai.OpenAI(base_url=address, api_key=key or "none", **options) as client:
                yield client
        finally:
            server.http.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def chat(tiny_llama):
    chat = Chat(tiny_llama)
    chat.tokenizer.chat_template = (TRL_TEMPLATES / "qwen3.jinja").read_text()
    chat.context_length = chat.model.config.max_position_embeddings = 4096
    return chat


@pytest.fixture(scope="module")
def client(chat):
    with serving(chat) as client:
        yield client


@pytest.fixture
def script(chat, monkeypatch):
    """Has the model write a given text and stop, or with None go on for ever. Gives the prompts of each step."""

    def write(text, pause=0.0):
        ids, steps = text and [*chat.tokenizer.encode(text), 2], []

        def draw(logits, rollouts):
            steps.append([rollout.prompt.ids for rollout in rollouts])
            time.sleep(pause)
            return [Drawn(ids[len(rollout.completion.ids)] if ids else 70, -1.0) for rollout in rollouts]

        monkeypatch.setattr(sampler, "draw", draw)
        return steps

    return write


def streamed(client, **request):
    with client.chat.completions.stream(**ASK | request) as stream:
        return stream.until_done().current_completion_snapshot


def test_greedy_answers_are_those_of_generate(client, chat):
    ids = chat.tokenizer.apply_chat_template(ASK["messages"], add_generation_prompt=True, return_dict=False)
    expected = chat.model.generate(torch.tensor([ids]), max_new_tokens=7, pad_token_id=0)[0, len(ids) :]
    text = chat.tokenizer.decode(expected)
    whole = client.chat.completions.create(**ASK, temperature=0, max_completion_tokens=7, logprobs=True)
    for answer in (whole, streamed(client, temperature=0, max_tokens=7, stream_options={"include_usage": True})):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 7)
    first = chat.model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max().item()
    assert whole.choices[0].logprobs.content[0].logprob == pytest.approx(first, abs=1e-4)
    request = {"model": "tiny", "temperature": 0, "max_tokens": 7}
    both = client.completions.create(prompt=["the", chat.tokenizer.decode(ids)], n=2, **request)
    assert [choice.text == text for choice in both.choices] == [False, False, True, True]
    assert "".join(c.choices[0].text for c in client.completions.create(prompt=ids, stream=True, **request)) == text
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_reasoning_effort_turns_thinking_off_or_is_said_to_be_unused(client, tiny_llama, caplog):
    def prompt_length(**fields):
        return client.chat.completions.create(**ASK, max_tokens=1, **fields).usage.prompt_tokens

    unreasoned = prompt_length(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt_length(reasoning_effort="none") == unreasoned != prompt_length(reasoning_effort="high")
    with serving(Chat(tiny_llama)) as plain:
        for _ in range(2):
            plain.chat.completions.create(**ASK, max_tokens=1, reasoning_effort="high", verbosity="low", store=True)
    assert [caplog.text.count(f"{name} is not used") for name in ("reasoning_effort", "verbosity")] == [1, 1]


@pytest.mark.parametrize(
    ("ending", "variables", "is_taken"),
    [
        ("{{ mood }}", {"mood": "calm"}, True),
        ("{{ mood }}", {"mod": "calm"}, False),
        ("{% for mood in [1] %}{{ mood }}{% endfor %}", {"mood": "calm"}, False),
        ("", {"add_generation_prompt": False}, False),
        ("", {"enable_thinking": False, "thinking": False}, True),
        ("", {"enable_thinking": True}, False),
        ("<think>", {"enable_thinking": True}, True),
        ("<think>", {"enable_thinking": False}, False),
        ("{{ enable_thinking }}", {"enable_thinking": True, "thinking": True}, True),
        ("{{ enable_thinking }}", {"thinking": False}, False),
    ],
)
def test_a_template_variable_is_honoured_or_refused(tokenizer, ending, variables, is_taken):
    tokenizer.chat_template += "{% if add_generation_prompt %}" + ending + "{% endif %}"
    reader = RequestReader(RowEncoder(Prompting(tokenizer)), [], 8)
    with nullcontext() if is_taken else pytest.raises(InputError, match=f"never reads '{next(iter(variables))}'"):
        assert reader.chat(ASK | {"chat_template_kwargs": variables}).prompts


def test_reasoning_effort_reaches_the_template(tiny_llama):
    chat = Chat(tiny_llama)
    chat.tokenizer.chat_template = "{{ reasoning_effort }}" + chat.tokenizer.chat_template
    with serving(chat) as client:
        usage = client.chat.completions.create(**ASK, max_tokens=1, reasoning_effort="high").usage
    asked = {"add_generation_prompt": True, "return_dict": False}
    with_it, without = (
        len(chat.tokenizer.apply_chat_template(ASK["messages"], **asked, reasoning_effort=effort))
        for effort in ("high", "")
    )
    assert usage.prompt_tokens == with_it > without


def test_a_seeded_answer_is_the_same_in_any_company(client):
    def ask(seed):
        answer = client.chat.completions.create(**ASK, seed=seed, n=2, max_tokens=12, temperature=1 + seed / 9)
        return tuple(choice.message.content for choice in answer.choices)

    alone = [ask(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == alone and len({text for pair in alone for text in pair}) == 8


def test_requests_share_steps_and_a_closed_one_leaves(client, script):
    steps = script(None, 0.01)
    with client.chat.completions.create(**ASK, stream=True, max_tokens=4000) as endless:
        next(endless)
        client.completions.create(model="tiny", prompt=[5], max_tokens=3)
    assert any(len(step) == 2 for step in steps)
    with pytest.raises(openai.APITimeoutError):
        client.with_options(timeout=0.3).completions.create(model="tiny", prompt=[6], max_tokens=4000)
    for _ in range(50):
        steps.clear()
        client.completions.create(model="tiny", prompt=[7], max_tokens=3)
        if steps == [[[7]]] * 3:
            return
    pytest.fail("a request that was closed still runs")


def test_a_request_past_the_limits_is_refused_before_it_is_tokenized(client, monkeypatch):
    monkeypatch.setattr(RowEncoder, "prompt", lambda *_: pytest.fail("it was tokenized"))
    with pytest.raises(openai.APIStatusError, match="8 MiB at most"):
        client.completions.create(model="tiny", prompt="stone " * 2_500_000)
    with pytest.raises(openai.BadRequestError, match="1,048,576 new tokens at most"):
        client.chat.completions.create(**ASK, n=1024, max_tokens=2000)
    with pytest.raises(openai.BadRequestError, match="1,048,576 new tokens at most"):
        client.completions.create(model="tiny", prompt=["a"] * 32, n=32, max_tokens=2000)


def test_the_largest_requests_are_refused_in_little_memory(client):
    large = [
        {"prompt": "stone " * 1_300_000},
        {"prompt": "x" * 7_800_000},
        {"prompt": [7] * 2_000_000},
        {"prompt": [0.5] * 1_000_000},
    ]
    with memory_cap(500):
        for request in large:
            with pytest.raises(openai.BadRequestError, match=r"context is 4,096|prompt: "):
                client.post("/completions", cast_to=object, body=request)
        with pytest.raises(openai.BadRequestError, match="context is 4,096"):
            client.chat.completions.create(model="tiny", messages=[user("stone " * 1_300_000)])


def test_a_small_request_does_not_wait_for_a_large_one_whose_answers_stay_the_same(chat):
    prompt, sampling, steps = Prompt([5, 6, 7], 9, Key(3)), Sampling(12, temperature=1), []
    model = sampler.Sampler(chat.model, (), max_rows=4)
    (expected,) = model.sample([prompt], sampling)
    batcher, written, ended = Batcher(model), defaultdict(list), threading.Event()

    def of_large(token):
        written[token.choice].append(token.id)
        steps.append("large")
        if len(steps) == 8:  # it holds every row
            batcher.submit(Job([Prompt([9], 2)], Sampling(2), lambda _: steps.append("small")))
        if steps.count("large") == 9 * 12:
            ended.set()

    with batcher:
        batcher.submit(Job([prompt], sampling, of_large))
        assert ended.wait(60)
    assert steps[:16].count("small") == 4
    assert [written[at] for at in range(9)] == [completion.ids for completion in expected]


def test_a_tool_call_and_its_result(client, chat, script):
    call = '<tool_call>\n{"name": "weigh", "arguments": {"thing": "café"}}\n</tool_call>'
    script(f"<think>\nHm <b>\n</think>\n\nI will <see>.\n{call}\n{call}")
    for answer in (streamed(client, tools=TOOLS), client.chat.completions.create(**ASK, tools=TOOLS)):
        (choice,) = answer.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm <b>", "I will <see>.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weigh", {"thing": "café"})] * 2, "tool_calls")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3 g"} for call in choice.message.tool_calls]
    steps = script("It is <tool_call> 3")
    answer = client.chat.completions.create(model="tiny", messages=[user("a"), choice.message, *results], tools=TOOLS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("It is <tool_call> 3", "stop")
    assert call in (shown := chat.tokenizer.decode(steps[0][0])) and shown.count("3 g") == 2


def test_a_developer_message_and_a_top_p_of_zero_mean_what_they_do_to_openai(client):
    def ask(role, **sampling):
        messages = [{"role": role, "content": "be quick"}, user("red cat")]
        answer = client.chat.completions.create(model="tiny", messages=messages, max_tokens=6, **sampling)
        return answer.choices[0].message.content, answer.usage.prompt_tokens

    assert ask("developer", top_p=0) == ask("system", temperature=0)


def test_a_stop_string_is_never_sent(client, script):
    script("the red ENE cat END dog")
    for answer in (streamed(client, stop=["END", "dog"]), client.chat.completions.create(**ASK, stop="END")):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("the red ENE cat ", "stop")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role"),
        ({"messages": [user("stone " * 5000)]}, "context is 4,096"),
        ({"function_call": "auto"}, "function_call is not supported. Use tool_choice"),
        ({"extra_body": {"chat_template": "{{ messages }}"}}, "chat_template is not supported"),
        ({"extra_body": {"a_field_of_next_year": 1}}, "a_field_of_next_year is not supported"),
        ({"extra_body": {"structured_outputs": {"structural_tag": "a"}}}, "structural_tag is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"extra_body": {"add_generation_prompt": False}}, "add_generation_prompt"),
        ({"extra_body": {"guided_regex": "a("}}, "cannot be enforced"),
        ({"extra_body": {"guided_regex": "a", "guided_choice": ["b"]}}, "one form"),
        ({"extra_body": {"guided_regex": "a", "allowed_token_ids": [5]}}, "no token is left"),
        ({"logit_bias": {"384": 1}}, "outside the vocabulary"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "has no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among the tools"),
    ],
)
def test_bad_requests(client, change, said):
    with pytest.raises(openai.BadRequestError, match=said):
        client.chat.completions.create(**ASK | change)


def test_the_server_outlives_a_fault_of_the_model(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sampler, "draw", lambda *_: 1 / 0)
        for ask in (lambda: streamed(client), lambda: client.chat.completions.create(**ASK)):
            with pytest.raises(openai.APIError, match="could not answer"):
                ask()
    assert client.chat.completions.create(**ASK, max_tokens=1).usage.completion_tokens == 1


def test_who_is_served(client, chat, tiny_llama, capsys, monkeypatch):
    for headers in ({"Origin": "http://page.invalid"}, {"Host": "page.invalid"}):
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers=headers)
    with serving(chat, "a long secret") as keyed:
        assert keyed.models.list().data
        with pytest.raises(openai.AuthenticationError):
            keyed.with_options(api_key="another").chat.completions.create(**ASK)
    monkeypatch.delenv("TRUETUNE_API_KEY", raising=False)
    assert main(["serve", tiny_llama, "--port", str(client.base_url.port)]) == 2
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listened"))
    assert main(["serve", tiny_llama, "--host", "0.0.0.0"]) == 2
    said = capsys.readouterr().err
    assert "another --port" in said and "TRUETUNE_API_KEY" in said


def test_the_command_says_where_it_serves(tiny_gpt2, capsys, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda _, sockets: print(sockets[0].getsockname()[1]))
    assert main(["serve", tiny_gpt2, "--port", "0", "--served_model_name", "mine"]) == 0
    address, port = capsys.readouterr().out.splitlines()
    assert address == f"Serving mine at http://127.0.0.1:{port}/v1"
