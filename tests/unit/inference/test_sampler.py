import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import MptConfig, MptForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from tests.helpers.tiny import make_model
from truetune.errors import InputError, RunError
from truetune.inference.draw import draw, seed_of
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Rollout, Sampling
from truetune.inference.text import TextStream

STOPS = range(20, 60)


def prompts(lengths, count=1):
    rng = random.Random(0)
    return [Prompt(rng.choices(range(3, 384), k=n), count, Key(1, 2, row)) for row, n in enumerate(lengths)]


def generated(model, ids, count, stops=None):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
    ids = torch.tensor([ids])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mamba"])
def test_greedy_output_is_that_of_generate(family):
    model, asked = make_model(family, tie_word_embeddings=False).eval(), prompts([5, 5, 1, 9])
    for prompt, (completion,) in zip(asked, Sampler(model, STOPS).sample(asked, Sampling(8)), strict=True):
        assert completion.ids == generated(model, prompt.ids, 8, list(STOPS))
        assert completion.finished == (completion.ids[-1] in STOPS)


def test_a_sample_depends_on_its_key_and_index_alone():
    model, asked, sampling = make_model().eval(), prompts([4, 4, 7], 3), Sampling(8, 0.7, 0.9, entropies=True)
    groups = Sampler(model, STOPS).sample(asked, sampling)
    ids = [[completion.ids for completion in group] for group in groups]
    assert len({tuple(one) for group in ids for one in group}) == 9
    assert [[c.ids for c in group] for group in Sampler(model, STOPS, 2).sample(asked[::-1], sampling)] == ids[::-1]
    prompt, last = asked[2], groups[2][2]
    ((rest,),) = Sampler(model, STOPS).sample([Prompt([*prompt.ids, last.ids[0]], 1, prompt.key, 2, 7)], sampling)
    assert rest.ids == last.ids[1:]
    logits = model(torch.tensor([[*prompt.ids, *last.ids]])).logits[0, 6:-1] / 0.7
    assert last.entropies == pytest.approx(torch.distributions.Categorical(logits=logits).entropy().tolist(), abs=1e-5)
    assert last.log_probs == pytest.approx(logits.log_softmax(1)[range(len(logits)), last.ids].tolist(), abs=1e-5)


@pytest.mark.parametrize(("top_p", "top_k"), [(1, 0), (0.8, 0), (0.99, 0), (1, 5), (0.7, 9)])
def test_draws_follow_the_distribution_that_transformers_samples(top_p, top_k):
    logits, count = 2 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0)), 4000
    scores = TopKLogitsWarper(top_k or 600)(None, logits / 0.9)
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    sampling = Sampling(1, 0.9, top_p, top_k)
    rollouts = [Rollout(Prompt([0] * (at % 50)), 0, sampling, 1, seed_of(Key(), at // 50)) for at in range(count)]
    seen = Counter(drawn.token for drawn in draw(logits.expand(count, -1), rollouts))
    assert all(expected[token] > 0 for token in seen)
    for token in expected.topk(20).indices.tolist():
        assert abs(seen[token] - count * expected[token]) <= 4 * (count * expected[token]) ** 0.5


def test_what_cannot_be_sampled_is_said():
    model = make_model(max_position_embeddings=8).eval()
    ((cut,),) = Sampler(model, ()).sample(prompts([6]), Sampling(5))
    assert (len(cut.ids), cut.finished) == (2, False)
    with pytest.raises(InputError, match="context is 8"):
        Sampler(model, ()).sample(prompts([8]), Sampling())
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        Sampler(model, ()).sample(prompts([2]), Sampling(temperature=1))


def test_streamed_text_is_the_whole_text(tokenizer):
    rng = random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices(["é", "猫", " cat", "🙂", " ", "a"], k=60))
        stream = TextStream(tokenizer, tokenizer.encode("the 猫"))
        assert "".join(stream.add([token]) for token in tokenizer.encode(text)) + stream.add([], last=True) == text


def test_any_tokens_stream_as_they_decode(tokenizer):
    """Stray bytes too, and with a tokenizer that has no stream."""
    rng = random.Random(0)
    for each in (tokenizer, SimpleNamespace(decode=tokenizer.decode)):
        for _ in range(50):
            ids = rng.choices(range(len(tokenizer)), k=20)
            stream = TextStream(each, tokenizer.encode("the 猫")[:-1])
            assert "".join(stream.add([token]) for token in ids) + stream.add([], last=True) == tokenizer.decode(ids)


def test_a_context_with_another_name_ends_a_completion():
    model = MptForCausalLM(MptConfig(d_model=16, n_heads=2, n_layers=1, max_seq_len=8, vocab_size=32)).eval()
    ((completion,),) = Sampler(model, ()).sample([Prompt([1, 2, 3])], Sampling(20))
    assert (len(completion.ids), completion.finished) == (5, False)


def test_the_stock_decoder_writes_fewer_at_once_when_memory_runs_out(capsys):
    model, prompts = make_model().eval(), [Prompt([5, 6, at], 3, Key(row=at)) for at in (7, 8, 9)]
    sampling, sampler = Sampling(5, temperature=1), Sampler(model, (), fast=False)
    expected = [[each.ids for each in group] for group in sampler.sample(prompts, sampling)]

    def small(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(small)
    assert [[each.ids for each in group] for group in sampler.sample(prompts, sampling)] == expected
    assert "Out of memory" in capsys.readouterr().err
