"""What a resumed run notices of an edit. Each source is read with 1, and then 2, in place of `@@`."""

from functools import partial

import pytest

from truetune.code_digest import Change, change_between, code_digest

IMPORTS = "import functools, os, re, torch\n"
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
    "def h(text, by): return @@\nH = [functools.partial(h, by=1)]\ndef r(texts): return H[0](texts)",
    "class G:\n def h(self): return @@\ng = G()\ndef r(texts): return g.h()",
    "_, r = lambda texts: 0, lambda texts: texts > @@",
    "class B:\n @staticmethod\n def h(): return @@\nclass r(B): ...",
    "async def r(texts): return @@",
]
OTHER_VALUES = [
    "VOWEL = re.compile('[aeiou@@]')\ndef r(texts): return VOWEL.findall(texts)",
    "VOWEL = re.compile('[aeiou]', @@ * 8)\ndef r(texts): return VOWEL.findall(texts)",
    "FIND = re.compile('[aeiou@@]').findall\ndef r(texts): return FIND(texts)",
    "WORDS = {'a', '@@'}\ndef r(texts): return WORDS",
    "KEYS = {}\nKEYS['@@'] = 0\ndef r(texts): return KEYS",
    "SCORER = torch.nn.Softplus(beta=@@)\ndef r(texts): return SCORER(texts)",
    "class r:\n WORD = '@@'",
    "def make(address): return lambda texts: address\nr = make('host@@')",
    "LOG = ['@@']\nLOG.append(LOG)\ndef r(texts): LOG.append(texts)",
    "r = functools.partial(lambda texts, words: 0, words=['@@'])",
    "LIMIT = @@\ndef r(texts): return LIMIT",
    "def make(**bounds): return lambda texts: bounds\nr = make(most=(0, @@))",
    "def by(k): return lambda f: functools.wraps(f)(lambda texts: k * f(texts))\n@by(@@)\ndef r(texts): ...",
    "class R:\n def __init__(self, k): self.k = k\n def __call__(self, texts): ...\nr = R(@@)",
    "class R:\n def __init__(self, k): self.k = k\n def score(self, texts): ...\nr = R(@@).score",
    "r = functools.partial(lambda texts, weights: 0, weights={'a': @@})",
]
THE_SAME = [
    "def unused(): return @@\ndef r(texts): return os.environ, torch.ones(1)",
    "def r(texts):\n return 0  # comment @@",
    "r, max_steps = lambda texts: 0, @@",
    "_, r = lambda texts: @@, lambda texts: 0",
    "text = @@\ndef r(texts): return [text for text in texts]",
]


def changes(source, folder, strict=False):
    """From a source to itself, and to its edit. With no folder, no file holds it."""
    digests = []
    for at, number in enumerate("112"):
        text = "\n" * at + IMPORTS + source.replace("@@", number)
        file = folder / "rewards.py" if folder else "<stdin>"
        if folder:
            file.write_text(text)
        exec(compile(text, str(file), "exec"), names := {"__name__": "rewards"})
        digests.append(code_digest(names["r"], strict))
    return [change_between(digests[0], later) for later in digests[1:]]


@pytest.mark.parametrize(
    ("sources", "change"), [(OTHER_CODE, Change.CODE), (OTHER_VALUES, Change.VALUES), (THE_SAME, Change.NONE)]
)
def test_an_edit_is_told_by_its_kind(sources, change, tmp_path):
    for source in sources:
        assert changes(source, tmp_path) == [Change.NONE, change], source


def test_an_edit_is_told_where_no_file_holds_the_code():
    for source in OTHER_CODE:
        assert changes(source, None) == [Change.NONE, Change.CODE], source


@pytest.mark.parametrize("value", ["@@", "'@@'", "torch.ones(3) * @@"])
def test_a_loss_takes_what_it_reads_for_code(value, tmp_path):
    source = f"BY = {value}\ndef r(log_probs, inputs): return BY"
    assert changes(source, tmp_path, strict=True) == [Change.NONE, Change.CODE]


def test_a_loss_may_count_its_calls_and_read_a_sparse_tensor(tmp_path):
    source = "N = @@\nS = torch.eye(2).to_sparse()\ndef r(log_probs, inputs):\n global N\n N += 1\n return S"
    assert changes(source, tmp_path, strict=True) == [Change.NONE, Change.NONE]


def test_a_digest_of_bytecode_cannot_be_compared_but_its_name_can():
    now = code_digest(changes)
    assert change_between("0123abcd+0123abcd", now) == Change.UNKNOWN
    assert change_between("mine (0123abcd+0123abcd)", f"mine ({now})") == Change.UNKNOWN
    assert change_between("other (0123abcd+0123abcd)", f"mine ({now})") == Change.CODE
    assert change_between("", f"mine ({now})") == change_between(f"mine ({now})", "") == Change.CODE


def test_a_digest_follows_code_and_bound_numbers():
    def scaled(completions, by=1):
        return [by * len(text) for text in completions if text not in {"a", "b"}]

    assert code_digest(partial(scaled, by=2)) == code_digest(partial(scaled, by=2))
    assert len(set(map(code_digest, [scaled, partial(scaled, by=2), lambda: 1, lambda: 2]))) == 4
