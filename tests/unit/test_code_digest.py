"""What a resumed run notices of an edit. Each source is read with 1, and then 2, in place of `@@`."""

from functools import partial

import pytest

from truetune.code_digest import code_digest, same_code

IMPORTS = "import functools, os, torch\n"
OTHER_CODE = [
    "mine = type(os)('mine')\nmine.h = lambda: @@\ndef r(texts): return mine.h()",
    "r = lambda texts: @@",
    "def r(texts, by=@@): ...",
    "def r(texts, *, by='@@'): ...",
    "r = functools.partial(lambda texts, by: by, by=@@)",
    "def h(text): return h(text[1:]) if text else @@\ndef r(texts): return [h(text) for text in texts]",
    "@functools.lru_cache\ndef h(text): return @@\ndef r(texts): return h(texts)",
    "def h(text, by): return @@\nH = functools.partial(h, by=1)\ndef r(texts): return H(texts)",
    "class G:\n @classmethod\n def h(cls): return @@\ndef r(texts): return G.h()",
    "class R:\n def __call__(self, texts): return @@\nr = R()",
    "class r:\n def reset(self): return @@",
    "def join(*each): return lambda texts: each[0](texts)\nr = join(lambda texts: @@)",
    "def scaled(f): return functools.wraps(f)(lambda texts: @@ * f(texts))\n@scaled\ndef r(texts): ...",
    "@torch.no_grad()\ndef r(texts): return @@",
]
OTHER_VALUES = [
    "r = functools.partial(lambda texts, words: 0, words=['@@'])",
    "def h(text, by): return @@\nH = [functools.partial(h, by=1)]\ndef r(texts): return H[0](texts)",
    "class G:\n def h(self): return @@\ng = G()\ndef r(texts): return g.h()",
    "LIMIT = @@\ndef r(texts): return LIMIT",
    "def make(**bounds): return lambda texts: bounds\nr = make(most=(0, @@))",
    "def by(k): return lambda f: functools.wraps(f)(lambda texts: k * f(texts))\n@by(@@)\ndef r(texts): ...",
    "class R:\n def __init__(self, k): self.k = k\n def __call__(self, texts): ...\nr = R(@@)",
    "class R:\n def __init__(self, k): self.k = k\n def score(self, texts): ...\nr = R(@@).score",
    "r = functools.partial(lambda texts, weights: 0, weights={'a': @@})",
]
THE_SAME = [
    "def make(address): return lambda texts: address\nr = make('host@@')",
    "def unused(): return @@\ndef r(texts): return os.environ, torch.ones(1)",
    "LOG = ['@@']\nLOG.append(LOG)\ndef r(texts): LOG.append(texts)",
]


def digests(source, strict=False):
    for number in "112":
        exec(IMPORTS + source.replace("@@", number), names := {"__name__": "rewards"})
        yield code_digest(names["r"], strict)


@pytest.mark.parametrize("source", OTHER_CODE + OTHER_VALUES + THE_SAME)
def test_an_edit_is_told_by_its_kind(source):
    first, again, edited = digests(source)
    assert first == again
    assert (same_code(first, edited), first == edited) == (source not in OTHER_CODE, source in THE_SAME)


@pytest.mark.parametrize("value", ["@@", "'@@'", "torch.ones(3) * @@"])
def test_a_loss_takes_what_it_reads_for_code(value):
    first, again, edited = digests(f"BY = {value}\ndef r(log_probs, inputs): return BY", strict=True)
    assert first == again and not same_code(first, edited)


def test_a_loss_may_count_its_calls_and_read_a_sparse_tensor():
    source = "N, S = @@, torch.eye(2).to_sparse()\ndef r(log_probs, inputs):\n global N\n N += 1\n return S"
    assert len(set(digests(source, strict=True))) == 1


def test_a_digest_follows_code_and_bound_numbers():
    def scaled(completions, by=1):
        return [by * len(text) for text in completions if text not in {"a", "b"}]

    assert code_digest(partial(scaled, by=2)) == code_digest(partial(scaled, by=2))
    assert len(set(map(code_digest, [scaled, partial(scaled, by=2), lambda: 1, lambda: 2]))) == 4
