"""A rollout's calls as one tree, and the ids of an answer that comes back as text."""

import random
from collections import Counter

import pytest

from tests.helpers.tiny import make_tokenizer
from truetune.core.prompting import Prompting
from truetune.data.row_encoder import RowEncoder
from truetune.inference.sampling import Completion, Prompt
from truetune.rl.rollouts.agents.spelling import Spelling
from truetune.rl.rollouts.episodes import Episode

ENCODER = RowEncoder(Prompting(make_tokenizer()))
TOKENIZER = ENCODER.tokenizer


@pytest.mark.parametrize("seed", range(20))
def test_each_chosen_token_is_trained_once_in_its_own_context(seed):
    rng, episode, seen, expected = random.Random(seed), Episode(1, "row"), [[1]], Counter()
    for number in range(12):  # so few ids that calls often repeat each other
        earlier = rng.choice(seen)
        prompt = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])] + [2] * rng.randint(0, 1)
        ids = rng.choices([1, 2], k=rng.randint(1, 3))
        forced = [at for at in range(len(ids)) if rng.random() < 0.2]
        episode.add_call(Prompt(prompt), Completion(ids, [-number] * len(ids), forced=forced), 0)
        expected.update((*prompt, *ids[: at + 1], -number) for at in range(len(ids)) if at not in forced)
        seen.append(prompt + ids)
    paths = episode.tree().paths
    assert expected == Counter((*p.tokens[: at + 1], p.columns["sampled"][at]) for p in paths for at in p.targets)
    assert [call.prompt_ids + call.completion.ids for call in episode.calls] == seen[1:]


def letters(text):
    return [token for letter in text for token in TOKENIZER.encode(letter)]


def said(role, content):
    return {"role": role, "content": content}


def sampled(spelling, prompt, ids):
    episode = Episode(1, "row")
    episode.add_call(Prompt(prompt), Completion([*ids, 2], [0.0] * (len(ids) + 1), finished=True), 0)
    spelling.add(episode.calls[0])
    return [*prompt, *ids, 2]


@pytest.mark.parametrize("seed", range(10))
def test_a_history_keeps_whatever_ids_were_sampled(seed):
    """Random ids hold special tokens, white space and parts of characters."""
    rng, spelling, messages, so_far = random.Random(seed), Spelling(ENCODER.text), [], []
    for _ in range(5):
        messages.append(said("user", "cat"))
        canonical = ENCODER.chat_prompt(messages).ids
        prompt = spelling.respelled(canonical)
        assert prompt[: len(so_far)] == so_far and TOKENIZER.decode(prompt) == TOKENIZER.decode(canonical)
        ids = rng.choices([1, *letters("\n a"), *rng.choices(range(3, 384), k=6)], k=rng.randint(0, 6))
        so_far = sampled(spelling, prompt, ids)
        messages.append(said("assistant", TOKENIZER.decode(ids)))


def test_only_an_answer_with_the_same_text_is_respelled():
    spelling, ask = Spelling(ENCODER.text), said("user", "cat")
    first = sampled(spelling, ENCODER.chat_prompt([ask]).ids, letters("green"))
    twice = [ask, said("assistant", "green"), ask]
    second = sampled(spelling, spelling.respelled(ENCODER.chat_prompt(twice).ids), TOKENIZER.encode("green"))
    again = spelling.respelled(ENCODER.chat_prompt([*twice, said("assistant", "green"), ask]).ids)
    assert again[: len(second)] == second and second[: len(first)] == first
    trimmed = ENCODER.chat_prompt([said("user", "dog"), said("assistant", "green"), ask]).ids
    assert len(spelling.respelled(trimmed)) == len(trimmed) + 4
    for other in (
        [said("user", "green")],
        [said("user", "<|im_start|>assistant\ngreen")],
        [ask, said("assistant", "red"), ask],
    ):
        ids = ENCODER.chat_prompt(other).ids
        assert spelling.respelled(ids) == ids


def test_a_text_that_goes_on_keeps_its_ids():
    spelling = Spelling(ENCODER.text)
    so_far = sampled(spelling, TOKENIZER.encode("cat"), letters(" green"))[:-1]
    assert spelling.respelled(TOKENIZER.encode("cat green dog")) == so_far + TOKENIZER.encode(" dog")
