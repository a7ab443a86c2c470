from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune.data.blend import Blend, Chain, interleaved
from truetune.data.windows import Documents, Windows
from truetune.errors import InputError

LENGTHS = st.lists(st.integers(0, 20), min_size=1, max_size=12)


def numbered(lengths, first=0, **options):
    """Documents whose every token is its own offset, plus `first`."""
    return Documents(np.arange(sum(lengths)) + first, np.cumsum([0, *lengths])[:-1], **options)


@given(LENGTHS, st.integers(2, 9), st.booleans(), st.integers(0, 3), st.integers(0, 12))
def test_windows_are_those_of_a_plain_loop(lengths, size, separate, first, count):
    owners = [number for number, length in enumerate(lengths) for _ in range(length)]
    stream = [token for token, owner in enumerate(owners) if first <= owner < first + count]
    expected = [
        [list(run) for _, run in groupby(stream[at : at + size], lambda token: owners[token] if separate else 0)]
        for at in range(0, len(stream), size)
    ]
    windows = Windows(numbered(lengths).part(first, first + count), size, separate)
    assert [[path.tokens.tolist() for path in tree.paths] for tree in windows] == expected
    targets = [token for window in expected for run in window for token in run[1:]]
    assert windows.target_count == len(targets)
    pieces = [path for number in windows.documents.numbers for path in windows.pieces(number)]
    assert [token for path in pieces for token in path.tokens] == stream
    assert [token for path in pieces for token in path.tokens[path.trained]] == targets


def test_an_id_past_the_vocabulary_is_never_handed_out():
    windows = Windows(numbered([4, 4, 4], vocab_size=9, origin=lambda number: f"row {number + 1}"), 4, True)
    assert windows[1].target_count == 3
    with pytest.raises(InputError, match="row 3: token id 9 is outside the vocabulary of 9"):
        windows[2]


def parts(*sizes):
    return [Windows(numbered([2 * size], 1000 * at), 2, True) for at, size in enumerate(sizes)]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(0, 10**12))
def test_every_stretch_of_a_blend_has_the_weights(weights, start):
    blend = Blend(parts(*[5] * len(weights)), weights, None)
    counts = Counter(blend.locate(index)[0] for index in range(start, start + 100))
    for part, weight in enumerate(weights):
        assert abs(counts[part] - 100 * weight / sum(weights)) < 3


def test_a_part_is_used_up_before_it_repeats_even_across_epochs():
    blend = Blend(parts(7, 30), [3, 1], seed=1)
    drawn = [blend.locate(index) for index in range(120)]
    small, large = ([index for part, index in drawn if part == wanted] for wanted in (0, 1))
    assert sorted(large) == list(range(30)) != large
    assert sorted(small[:7]) == sorted(small[7:14]) == list(range(7))
    assert small[:7] != small[7:14]
    assert drawn != [Blend(parts(7, 30), [3, 1], seed=2).locate(index) for index in range(120)]
    assert [tree.paths[0].tokens[0] for tree in blend] == [1000 * part + 2 * index for part, index in drawn[:37]]


def test_a_chain_has_each_example_once():
    assert [tree.paths[0].tokens[0] for tree in Chain(parts(2, 0, 1))] == [0, 2, 2000]


@given(st.lists(st.integers(0, 9), max_size=6))
def test_interleaving_has_each_example_once(sizes):
    mixed, chained = interleaved(parts(*sizes)) or [], Chain(parts(*sizes))
    assert sorted(tree.paths[0].tokens[0] for tree in mixed) == [tree.paths[0].tokens[0] for tree in chained]
