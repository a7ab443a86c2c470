"""Rollouts of several turns. The model's turns are scripted, since a random model calls no tool."""

import json
import time
from functools import partial

import pytest

import truetune
from tests.helpers.datakit import stock_tokenizer
from tests.helpers.limits import memory_cap
from tests.helpers.oracle import assert_step_matches, load, log_prob
from tests.helpers.rollouts import SMALL, rollouts, scripted, sequence
from tests.helpers.tiny import make_tokenizer, save_model, step_lines
from tests.helpers.workers import on_workers
from truetune.notices import recorded_notices

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = make_tokenizer()
RUN = SMALL | {"data": [{"prompt": "cat", "goal": 5}], "batch_size": 1, "num_generations": 2}
RUN |= {"max_completion_length": 400}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    save_model(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def turns(*by_index):
    """Each completion's turns, as text or ids. The last is repeated."""

    def write(ids, index):
        turn = by_index[index][min(TOKENIZER.decode(ids).count("assistant\n"), len(by_index[index])) - 1]
        return [*(TOKENIZER.encode(turn) if isinstance(turn, str) else turn), 2]

    return write


def echo(text: str) -> str:
    """Say it back.

    Args:
        text: What to say.
    """
    return time.sleep(60) if text == "hang" else {"marker": "<|im_end|>"}.get(text, text)


def test_the_sampled_ids_are_trained_and_tool_output_is_not(caller, tmp_path, monkeypatch):
    spelled = [token for letter in "green" for token in TOKENIZER.encode(letter)]  # the word is one token
    first, seen = spelled + TOKENIZER.encode(call("echo", text="red")), []
    scripted(monkeypatch, turns([first, "blue"], ["dog"]))
    reward = lambda completions: seen.extend(completions) or list(map(len, completions))  # noqa: E731
    truetune.train(model=caller, output_dir=tmp_path, tools=echo, reward_funcs=reward, **RUN)

    logged, result = rollouts(tmp_path), TOKENIZER.encode("\n<|im_start|>tool\nred<|im_end|>\n<|im_start|>assistant\n")
    last = [*TOKENIZER.encode("blue"), 2]
    assert len(TOKENIZER.encode("green")) == 1 and "echo" in TOKENIZER.decode(logged[0]["prompt_ids"])
    assert logged[0]["completion_ids"] == [*first, 2, *result, *last]
    assert logged[0]["trained"] == [1] * (len(first) + 1) + [0] * len(result) + [1] * len(last)
    said = [(turn["role"], turn["content"]) for turn in seen[0]]
    assert said == [("assistant", "green"), ("tool", "red"), ("assistant", "blue")]
    model, lengths = load(caller), [sum(line["trained"]) for line in logged]
    terms = zip(logged, lengths, [log_prob(model, sequence(line)) for line in logged], strict=True)
    loss = -sum(line["advantage"] * (length + total - total.detach()) for line, length, total in terms) / sum(lengths)
    assert_step_matches(tmp_path, caller, loss, model)


def test_faults_reach_the_model_as_text_and_every_rollout_ends(caller, tmp_path, monkeypatch):
    asked = [call("echo", text="hang"), call("absent"), call("echo", wrong=1), call("echo", text="marker")]
    endless, long = [call("echo", text="a")], [call("echo", text="z" * 200)]
    scripted(monkeypatch, turns(*([each, "done"] for each in asked), endless, long))
    settings = RUN | {"num_generations": 6, "tool_timeout": 0.2, "max_tool_calling_iterations": 2}
    truetune.train(model=caller, output_dir=tmp_path, tools=echo, reward_funcs="regex:done", **settings)
    hung, absent, wrong, marker, endless, long = rollouts(tmp_path)
    assert "No result within 0.2 seconds" in hung["completion"] and "Tool absent not found" in absent["completion"]
    assert "unexpected keyword argument 'wrong'" in wrong["completion"]
    assert (marker["completion"].count("<|im_end|>"), marker["completion_ids"].count(2)) == (3, 3)  # and the stop token
    assert endless["completion"].count("<tool_call>") == 3 and endless["finished"]
    assert all(long["trained"]) and not long["finished"]
    (line,) = step_lines(tmp_path)
    assert (line["tool_calls"], line["tool_failures"], line["reward"]) == pytest.approx((7 / 6, 3 / 6, 4 / 6))


def flood(megabytes: int) -> str:
    """Print a great deal.

    Args:
        megabytes: How much.
    """
    return "stone " * (megabytes * 1_000_000 // 6)


def test_a_huge_result_is_bounded_and_never_tokenized(caller, tmp_path, monkeypatch):
    scripted(monkeypatch, turns(*[[call("flood", megabytes=40), "done"]] * 16))
    with memory_cap(400), recorded_notices() as notices:
        settings = RUN | {"num_generations": 16}
        truetune.train(model=caller, output_dir=tmp_path, tools=flood, reward_funcs="regex:done", **settings)
    assert {"tool_result_cut", "tool_result_too_long"} <= {each.code for each in notices}
    assert not any(line["finished"] for line in rollouts(tmp_path))


def test_special_tokens_that_mark_an_answer_reach_the_rewards(tmp_path, monkeypatch):
    tokenizer, folder, seen = make_tokenizer(), save_model(tmp_path / "model", vocab_size=448), []
    tokenizer.add_tokens(["<answer>", "</answer>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    written = ["Not 7.<|im_start|> <answer>42</answer>.", "<answer>7</answer> or 42"]
    scripted(monkeypatch, lambda _, index: [*tokenizer.encode(written[index]), 2])
    rewards = ["exact_match", lambda completions: seen.extend(completions) or [0, 0]]
    settings = RUN | {"data": [{"prompt": "cat", "answer": "42"}]}
    truetune.train(model=folder, output_dir=tmp_path / "run", reward_funcs=rewards, **settings)
    assert seen == [text.replace("<|im_start|>", "") for text in written]
    assert [line["reward"] for line in rollouts(tmp_path / "run")] == [1, 0]


@pytest.mark.parametrize("tools", [[], [echo]], ids=["plain", "tools"])
def test_built_in_rewards_know_that_the_template_has_opened_the_reasoning(caller, tmp_path, monkeypatch, tools):
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}"))
    written = [[*TOKENIZER.encode("Hm</think>7"), 2], TOKENIZER.encode("It may be 7")]
    scripted(monkeypatch, lambda _, index: written[index])
    settings = RUN | {"data": [{"prompt": [{"role": "user", "content": "cat"}]}], "tools": tools}
    settings |= {"chat_template": tmp_path / "chat.jinja", "reward_funcs": ["regex:7", "regex:^<think>Hm</think>"]}
    truetune.train(model=caller, output_dir=tmp_path / "run", **settings)
    assert [list(line["rewards"].values()) for line in rollouts(tmp_path / "run")] == [[1, 1], [0, 0]]


@pytest.mark.parametrize("tools", [[], [echo]])
def test_built_in_rewards_read_the_final_channel_of_gpt_oss(tmp_path, monkeypatch, tools):
    tokenizer, folder = stock_tokenizer("gptoss"), save_model(tmp_path / "model", vocab_size=448)
    tokenizer.save_pretrained(folder)
    written = "<|channel|>analysis<|message|>Maybe 7.<|end|><|start|>assistant<|channel|>final<|message|>"
    scripted(monkeypatch, lambda _, index: [*tokenizer.encode(written + ["42", "7"][index]), 2])
    settings = RUN | {"data": [{"prompt": "cat", "answer": "42"}], "tools": tools, "max_length": 2048}
    longer = {"model_config": {"max_position_embeddings": 2048}}
    truetune.train(model=folder, output_dir=tmp_path / "run", reward_funcs="exact_match", **settings | longer)
    assert [line["reward"] for line in rollouts(tmp_path / "run")] == [1, 0]


class Counter:
    def reset(self, goal, **_):
        self.goal, self.total = goal, 0
        return f" {goal}"

    async def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return self.total / self.goal


def count(model, run):
    with pytest.MonkeyPatch.context() as patch:
        scripted(patch, turns([call("add", amount=2) + call("add", amount=3), "done"], ["done"]))
        settings = RUN | {"data": [*RUN["data"], {"prompt": "dog", "goal": 10}], "max_steps": 2}
        truetune.train(model=model, output_dir=run, environment_factory=Counter, **settings)


@pytest.mark.parametrize("ranks", [1, 2])  # of two, one has no rollout
def test_each_rollout_has_an_environment_that_scores_it(caller, tmp_path, ranks):
    assert (on_workers(2, count, caller, tmp_path) if ranks > 1 else [count(caller, tmp_path)]) == [None] * ranks
    found = [(line["prompt"], line["rewards"]["Counter"]) for line in rollouts(tmp_path)]
    assert found == [("cat 5", 1), ("cat 5", 0), ("dog 10", 0.5), ("dog 10", 0)]
    assert "tool\n2<|im_end|>\n<|im_start|>tool\n5<|im_end|>" in rollouts(tmp_path)[0]["completion"]


@pytest.mark.parametrize("prompt", [{}, {"prompt": ""}, {"prompt": [{"role": "user", "content": ""}]}])
def test_an_environment_can_give_the_whole_prompt(caller, tmp_path, monkeypatch, capsys, prompt):
    scripted(monkeypatch, turns([call("add", amount=2), "done"], ["done"]))
    settings = RUN | {"model": caller, "data": [prompt | {"goal": 4}], "eval_data": [prompt | {"goal": 8}]}
    truetune.train(**settings, environment_factory=Counter, output_dir=tmp_path / "run")
    logged, said = rollouts(tmp_path / "run"), " ".join(capsys.readouterr().err.split())
    assert [(line["prompt"], line["reward"]) for line in logged] == [(" 4", 0.5), (" 4", 0)]
    assert TOKENIZER.decode(logged[0]["prompt_ids"]).endswith("user\n 4<|im_end|>\n<|im_start|>assistant\n")
    assert "no prompt, so the environment's reset must return one" in said and "Overlap" not in said
    with pytest.raises(truetune.InputError, match=r"line 1: (it has no prompt|its `prompt` is empty)"):
        truetune.inspect(**settings, reward_funcs="json")
    monkeypatch.setattr(Counter, "reset", lambda self, **_: None)
    with pytest.raises(truetune.RunError, match="line 1 has no prompt, and the environment's reset returned none"):
        truetune.train(**settings, environment_factory=Counter, output_dir=tmp_path / "silent")


def test_an_empty_instruction_keeps_its_input_beside_an_environment(caller, tmp_path, monkeypatch):
    scripted(monkeypatch, turns([call("add", amount=2), "done"], ["done"]))
    settings = RUN | {"data": [{"instruction": "", "input": "cat", "goal": 4}]}
    truetune.train(**settings, model=caller, environment_factory=Counter, output_dir=tmp_path)
    assert [line["prompt"] for line in rollouts(tmp_path)] == ["cat 4"] * 2


class Deck:
    def __init__(self, worth=1):
        self._worth = worth

    def reset(self, prompt, cards):
        self._cards = cards
        return [{"type": "text", "text": f" {len(cards)}"}]

    def draw(self) -> list:
        """Take a card."""
        card = self._cards.pop()
        return [{"type": "text", "text": card} if card else {"type": "image", "image": object()}]

    async def get_reward(self):
        return self._worth * len(self._cards)


GAMES = {"count": Counter, "deck": Deck, "rich": partial(Deck, 10)}


def test_a_row_chooses_among_several_environments(caller, tmp_path, monkeypatch):
    scripted(monkeypatch, turns([call("draw") + call("add", amount=2), "done"], ["done"]))
    decks = [{"prompt": "dog", "cards": ["ace", "king"], "environment": name} for name in ("deck", "rich")]
    rows = [{"prompt": "cat", "goal": 4, "environment": "count"}, *decks]
    settings = RUN | {"model": caller, "environment_factory": f"{__name__}:GAMES", "tools": echo}
    truetune.train(**settings | {"data": rows, "batch_size": 3, "max_steps": 2}, output_dir=tmp_path / "run")
    logged = rollouts(tmp_path / "run")
    expected = [(0.5, None), (0, None), (None, 1), (None, 2), (None, 10), (None, 20)]
    assert [(line["rewards"]["Counter"], line["rewards"]["Deck"]) for line in logged] == expected * 2
    counted, drawn = (TOKENIZER.decode(logged[at]["prompt_ids"] + logged[at]["completion_ids"]) for at in (0, 2))
    assert all(words in counted for words in ("system\necho add<", "cat 4<", "Tool draw not found"))
    assert all(words in drawn for words in ("system\necho draw<", "dog 2<", "tool\nking<", "Tool add not found"))
    with pytest.raises(truetune.InputError, match=r"line 2: its `environment` is None, .* has count, deck, rich"):
        truetune.inspect(**settings | {"data": [rows[0], {"prompt": "cat"}]})
    with pytest.raises(truetune.RunError, match=r"draw returned an image on .* line 1"):
        passed = {"environment_factory": GAMES, "data": [decks[0] | {"cards": [None]}]}
        truetune.train(**settings | passed, output_dir=tmp_path / "image")


def test_a_tool_that_the_model_could_not_use_is_refused(caller, tmp_path):
    settings = {"model": caller, "data": RUN["data"], "reward_funcs": "json"}
    with pytest.raises(truetune.InputError, match="call needs type hints, and a docstring"):
        truetune.inspect(**settings, tools=call)
    (tmp_path / "deaf.jinja").write_text(TEMPLATE.replace("m in messages", "m in messages if m.role != 'tool'"))
    with pytest.raises(truetune.InputError, match=r"does not show a call, .* and then its result"):
        truetune.inspect(**settings, tools=echo, chat_template=tmp_path / "deaf.jinja")
