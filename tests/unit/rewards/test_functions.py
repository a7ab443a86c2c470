"""The built-in rewards, users' code, and time limits."""

import asyncio
import json
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from truetune.config import build_config
from truetune.config.paths import with_absolute_paths
from truetune.errors import InputError
from truetune.rl.rewards.built_in import built_in
from truetune.rl.rewards.calls import TimedOut, call_all
from truetune.rl.rewards.functions import load_reward_functions
from truetune.settings import build_settings


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("exact_match", "Paris", [" Paris\n", "<think>Rome?</think>Paris"], ["paris", "Paris.", ""]),
        ("exact_match", "2 + 2 = 4\n#### 4", ["4", "So:\n#### 4"], ["#### 44"]),
        ("math", "It is 500 * 2.\n#### 1,000", ["The answer is 1000.", r"$\boxed{10^3}$", "5\n#### 1,000"], ["1", ""]),
        ("math", r"\frac{1}{2}", ["0.5", "#### Step 1\nHalve it: $1/2$"], ["2", "<think>0.5</think>No idea."]),
        ("math", r"Add 3 and 4, so $x = \boxed{7}$.", ["7"], ["3", "4"]),
        ("exact_match", ("Oslo", "Christiania"), ["Oslo", "<answer>Christiania</answer>. Bye"], ["Bergen", ""]),
        ("math", ("3", "1/2"), ["3", "0.5"], ["2"]),
        ("json", None, ['{"a": "drop </think> tags"}', '<think>"</think>["</think>"]', "Hm</think>[]"], ["<think>[]"]),
        ("json", None, ['{"a": [1]}', " [] "], ["7", "{'a': 1}", '{"a": NaN}', "[" * 100_000, "{} more"]),
        ("math", "42", ["Maybe 7. <answer>42</answer>"], ["Maybe 42. <answer>7</answer>"]),
        ("math", r"2\sqrt{2}", [r"2\sqrt{2}", "So:\n#### \\sqrt{8}"], [r"\sqrt{2}", "2"]),
        ("math", "(1, x+1)", ["(1, 1+x)"], ["(1, x)"]),
        ("math", "1e-05", ["0.00001", "1e-5"], ["1", "-5"]),
        ("math", "7", ["<think>8?</think>7"], ["<think>It may be 7"]),
        (r"regex:^\d{1,3}$", None, ["7", "123\n"], ["1234", "a 1"]),
        (r"regex:^<think>.+</think>\d$", None, ["<think>Hm</think>7"], ["7", "<think>7"]),
    ],
)
def test_built_in_rewards(name, reference, right, wrong):
    references = {"reference": [reference] * len(right + wrong)} if reference else {}
    assert built_in(name)(right + wrong, **references) == [1] * len(right) + [0] * len(wrong)


def test_a_blank_reference_scores_nothing():
    for name in ("exact_match", "math"):
        assert built_in(name)(["", " ", "4", ""], ["", " \n", (), "####"]) == [None] * 4


def test_every_spelling_of_a_function_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that sys.path is put back
    (tmp_path / "beside_it.py").write_text("VALUE = 3\ndef score(completions): return 4")
    (tmp_path / "mine.py").write_text("from beside_it import VALUE\ndef score(completions): return VALUE")
    entries = ["mine.py:score,beside_it:score", "regex:a{1,2}", lambda completions: 5, json.dumps]
    settings = with_absolute_paths(build_config(reward_funcs=entries))
    names = [f"{tmp_path}/mine.py:score", "beside_it:score", "regex:a{1,2}", "<python>:lambda", "json:dumps"]
    assert settings.to_plain()["reward_funcs"] == names
    functions = load_reward_functions(settings.rewards)
    assert [each.name for each in functions] == ["score", "score_2", "regex", "lambda", "dumps"]
    assert [each.function(["a"]) for each in functions] == [3, 4, [1], 5, '["a"]']


def test_no_two_functions_share_a_name():
    def json_2(completions): ...

    functions = load_reward_functions(build_settings(reward_funcs=["json", "json", json_2]))
    assert [each.name for each in functions] == ["json", "json_2", "json_2_2"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": "absent.py:score"}, "there is no file absent.py"),
        ({"reward_funcs": "good.py:scor"}, "good.py has no scor. It defines: score"),
        ({"reward_funcs": "good.py:LIMIT"}, "of type int, and cannot be called"),
        ({"reward_funcs": "broken.py:score"}, r"cannot be imported: ZeroDivisionError.*\(broken.py line 2\)"),
        ({"reward_funcs": "regex:("}, "not a regular expression"),
        ({"reward_funcs": "<python>:score"}, "passed from Python"),
        ({"reward_funcs": "json", "reward_weights": [1, 2]}, "2 weights for 1 reward_funcs"),
        ({"tools": "good.py:score"}, "tools has no effect without reward_funcs"),
        ({"reward_funcs": "json", "vllm_server_base_url": "http://me:key@a.invalid"}, "A key goes in VLLM_API_KEY"),
    ],
)
def test_a_faulty_setting_is_explained(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "good.py").write_text("LIMIT = 1\ndef score(): ...")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    with pytest.raises(InputError, match=message):
        load_reward_functions(build_settings(**settings))


def _swallows_errors():
    while True:
        try:
            signal.alarm(0)  # as math-verify does
            time.sleep(60)
        except Exception:
            continue


def test_every_kind_of_hang_is_ended():
    hangs = [_swallows_errors, lambda: re.match("(a+)+$", "a" * 60 + "b"), lambda: asyncio.sleep(60)]
    *hung, last = call_all([*hangs, lambda: 7], 0.1)
    assert [type(outcome.error) for outcome in hung] == [TimedOut] * 3 and last == (7, None)
    with ThreadPoolExecutor(1) as pool:  # where no signal arrives
        (outcome,) = pool.submit(call_all, [lambda: time.sleep(2)], 0.1).result()
    assert isinstance(outcome.error, TimedOut)


def _falls_back():
    try:
        time.sleep(60)
    except:  # noqa: E722
        return [0]


def _retries_for_ever():
    while True:
        with suppress(BaseException):
            time.sleep(60)


def _retries_in_a_handler():
    while True:
        try:
            time.sleep(60)
        except:  # noqa: E722
            continue


def _raises_its_own():
    try:
        time.sleep(60)
    except BaseException:
        raise ValueError from None


def test_a_bare_except_cannot_swallow_the_time_limit():
    outcomes = call_all([_falls_back, _retries_for_ever, _retries_in_a_handler, _raises_its_own], 0.1)
    assert [type(outcome.error) for outcome in outcomes] == [TimedOut] * 4
    assert sys.exception() is None


def test_an_async_call_that_blocks_or_is_cancelled_spoils_no_other():
    async def blocks():
        released.wait(60)

    async def cancelled():
        raise asyncio.CancelledError

    released = threading.Event()
    (hung,) = call_all([blocks], 0.1)
    failed, later = call_all([cancelled, lambda: asyncio.sleep(0, 7)], 5)
    released.set()
    assert (type(hung.error), type(failed.error), later) == (TimedOut, asyncio.CancelledError, (7, None))


def test_a_limit_can_be_as_good_as_none():
    assert call_all([lambda: 7, lambda: asyncio.sleep(0.01, 8)], 1e30) == [(7, None), (8, None)]


def test_async_calls_run_together():
    both = asyncio.Barrier(2)
    assert sorted(call_all([both.wait, both.wait], 30)) == [(0, None), (1, None)]
