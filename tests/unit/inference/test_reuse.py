"""Prompts that take their beginnings from the cache, against the model's own forward."""

import random

import pytest
import torch

from tests.unit.inference.test_decoders import STOPS, tiny, with_kernel
from truetune.inference.decoders import continuous
from truetune.inference.decoders.attention import gathered_attention
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Sampling

SAMPLING = Sampling(6, 1.0)


@torch.no_grad()
def own_log_probs(model, rollout):
    prompt, ids = rollout.prompt.ids, rollout.completion.ids
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(1)[range(len(ids)), ids].tolist()


@pytest.mark.parametrize(
    ("family", "free_bytes"), [("llama", 1 << 30), ("mistral", 100_000), ("gpt_oss", 1), ("portable", 200_000)]
)
def test_conversations_that_grow_fork_and_are_cancelled(family, free_bytes, monkeypatch):
    sampler = (
        with_kernel(tiny("llama"), gathered_attention) if family == "portable" else Sampler(tiny(family), STOPS, 5)
    )
    assert sampler.choice.continuous
    monkeypatch.setattr(continuous, "_free_bytes", lambda _: free_bytes)
    rng, queue, rollouts = random.Random(0), sampler.queue(remembered=4), []
    for row in range(40):
        earlier = rng.choice(rollouts[-6:]) if rollouts else None
        known = [*earlier.prompt.ids, *earlier.completion.ids] if earlier else [5]
        known = known[: rng.choice([len(known), len(known), rng.randint(1, len(known))])]
        ids = known + rng.choices(range(3, 384), k=rng.choice([0, 1, 7]))
        rollouts += queue.add(Prompt(ids, rng.randint(1, 2), Key(0, 0, row)), SAMPLING)
        for _ in range(rng.choice([0, 0, 2, 9])):
            queue.step()
        if row % 7 == 0:
            queue.cancel(rng.choice(rollouts[-3:]))
    while queue:
        queue.step()
    for rollout in rollouts:
        assert rollout.completion.log_probs == pytest.approx(own_log_probs(sampler.model, rollout), abs=2e-4)


def test_no_token_of_a_conversation_is_read_twice():
    model, read = tiny("gpt2"), []
    sampler = Sampler(model, (), 8)
    queue, system = sampler.queue(remembered=6), list(range(100, 140))
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    chats = [[*system, 7 + row] for row in range(3)]
    for turn in range(10):
        rollouts = [queue.add(Prompt([*chat, 50 + turn], key=Key(0, turn, 0)), SAMPLING)[0] for chat in chats]
        while queue:
            queue.step()
        chats = [[*rollout.prompt.ids, *rollout.completion.ids] for rollout in rollouts]
    assert sum(read) == sum(len(chat) - 1 for chat in chats) - 2 * len(system)


@pytest.mark.parametrize("fast", [True, False])
def test_a_completion_goes_on_under_new_weights(fast):
    model = tiny("llama")
    sampler = Sampler(model, (), 3, fast=fast)
    sampler.kept_bytes = 1 << 30
    with sampler.kept_queue(remembered=9) as queue:
        rollouts = [
            each for row in range(3) for each in queue.add(Prompt([5, 6, 7 + row], 2, Key(0, 0, row)), SAMPLING)
        ]
        for _ in range(3):
            queue.step()
    before = [own_log_probs(model, rollout) for rollout in rollouts]
    assert {len(each) for each in before} == {0, 3}
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with sampler.kept_queue(remembered=9) as queue:
        queue.resume(rollouts)
        while queue:
            queue.step()
    for rollout, old in zip(rollouts, before, strict=True):
        expected = old + own_log_probs(model, rollout)[len(old) :]
        assert len(expected) == 6 and rollout.completion.log_probs == pytest.approx(expected, abs=2e-4)
