"""Reward functions for sums.jsonl, whose rows are all the sums of two numbers from 1 to 14."""

import re


def correct(completions, answer, **_):
    """1 if the last number in the completion is the row's answer."""
    return [
        float(re.findall(r"\d+", text)[-1:] == [str(wanted)]) for text, wanted in zip(completions, answer, strict=True)
    ]


def brief(completions, completion_ids, **_):
    """Near 1 for a bare number, and 0 from 16 tokens on. To say nothing earns nothing."""
    return [
        max(1 - len(ids) / 16, 0) * bool(re.search(r"\d", text))
        for text, ids in zip(completions, completion_ids, strict=True)
    ]
