"""Packing, splitting and fixed shapes, against each path laid out alone."""

from dataclasses import fields

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune.core.batch import Fixed, Packing, build_batch, split
from truetune.core.tree import BRANCHES, TokenPath, Tree
from truetune.kernels.fixed_shapes import dense_attention
from truetune.model.layers.attention import AttentionCall, plain_attention
from truetune.model.layers.dropout import AttentionDropout


@st.composite
def paths(draw):
    tokens = draw(st.lists(st.integers(1, 3), min_size=2, max_size=8))  # so few that beginnings often agree
    trained = draw(st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens)))
    trained[draw(st.integers(1, len(tokens) - 1))] = True
    return TokenPath.of(tokens, trained, draw(st.integers(0, 1)))


forests = st.lists(
    st.lists(paths(), min_size=1, max_size=3).map(lambda some: Tree(tuple(some))), min_size=1, max_size=6
)
packed_shapes = st.builds(Fixed, st.just(1), st.integers(4, 32), st.integers(1, 4))
packed_layouts = st.builds(
    Packing, minimal=st.booleans(), multiple=st.sampled_from([1, 16]), fixed=st.none() | packed_shapes
)
padded_layouts = st.builds(
    Packing,
    packed=st.just(False),
    minimal=st.booleans(),
    fixed=st.none() | st.builds(Fixed, st.integers(1, 4), st.integers(4, 9), st.integers(1, 4)),
)
layouts = packed_layouts | padded_layouts


def dense_mask(batch):
    """Who sees whom, over the flat batch, by plain loops."""
    seen = np.zeros((batch.tokens, batch.tokens), dtype=bool)
    if batch.segments is None:
        width, attended = batch.input_ids.shape[1], batch.attention_mask.flatten().numpy()
        for token in range(batch.tokens):
            seen[token, token - token % width : token + 1] = attended[token - token % width : token + 1]
        return seen
    starts = batch.segments.query_starts
    for segment in range(len(batch.segments)):
        for token in range(starts[segment], starts[segment + 1]):
            seen[token, [key for key in batch.segments.keys(segment) if key <= token]] = True
    return seen


def predictions(batch):
    """Each real target as (example, branch, the tokens that its predictor sees, the token)."""
    seen, ids, positions = dense_mask(batch), batch.input_ids.flatten().numpy(), batch.position_ids.flatten().numpy()
    found = []
    for index, token, slot in zip(batch.target_index, batch.target_tokens, batch.target_slot.tolist(), strict=True):
        if slot // BRANCHES < len(batch.examples):
            assert positions[seen[index]].tolist() == list(range(seen[index].sum()))
            found.append((batch.examples[slot // BRANCHES], slot % BRANCHES, ids[seen[index]].tolist(), int(token)))
    return found


def wanted(trees):
    return sorted(
        (example, path.branch, path.tokens[:at].tolist(), path.tokens[at])
        for example, tree in enumerate(trees)
        for path in tree.paths
        for at in np.flatnonzero(path.trained)
    )


@given(forests, layouts, st.integers(1, 40))
def test_every_target_is_predicted_once_from_its_own_path_alone(trees, layout, budget):
    batches = [build_batch(trees, layout, group) for group in split(trees, layout, budget)]
    assert sorted(found for batch in batches for found in predictions(batch)) == wanted(trees)


@given(forests, layouts)
def test_counts_are_those_of_each_example_and_branch(trees, layout):
    counts = build_batch(trees, layout).target_counts
    expected = [[sum(p.trained.sum() for p in tree.paths if p.branch == b) for b in range(BRANCHES)] for tree in trees]
    assert counts[: len(trees)].tolist() == expected
    assert not counts[len(trees) :].any()


@given(forests, layouts)
def test_every_token_sees_something(trees, layout):
    assert dense_mask(build_batch(trees, layout)).any(1).all()


@given(forests, packed_layouts)
def test_visible_until_is_the_same_mask(trees, layout):
    batch = build_batch(trees, layout)
    places = np.arange(batch.tokens)
    assert ((places <= places[:, None]) & (places[:, None] < batch.segments.visible_until) == dense_mask(batch)).all()


@given(forests)
def test_each_distinct_beginning_is_computed_once(trees):
    paths = [path for tree in trees for path in tree.paths]
    beginnings = {tuple(path.tokens[: at + 1]) for path in paths for at in range(path.targets[-1])}
    assert build_batch(trees, Packing()).tokens == len(beginnings)


@given(forests, layouts, layouts)
def test_a_token_has_the_same_key_in_any_layout(trees, first, second):
    keys = [
        batch.token_keys.flatten()[batch.target_index] for batch in (build_batch(trees, x) for x in (first, second))
    ]
    targets = sum(tree.target_count for tree in trees)
    assert torch.equal(keys[0][:targets], keys[1][:targets])


@given(forests, st.booleans(), st.booleans(), st.integers(1, 40), st.none() | st.integers(2, 8))
def test_only_a_lone_example_exceeds_the_budget(trees, packed, minimal, budget, limit):
    layout = Packing(packed, minimal, alone_above=limit)
    for group in split(trees, layout, budget):
        if len(group) > 1:
            assert build_batch(trees, layout, group).tokens <= budget
            assert limit is None or max(trees[index].longest for index in group) <= limit


@given(forests, st.booleans(), st.booleans(), st.integers(1, 4))
def test_fixed_shapes_are_one_shape(trees, packed, minimal, examples):
    fixed = Fixed(1, 24, examples) if packed else Fixed(3, 8, examples)
    layout = Packing(packed, minimal, fixed=fixed)
    for group in split(trees, layout, 1):
        batch = build_batch(trees, layout, group)
        shapes = {getattr(batch, f.name).shape for f in fields(batch) if torch.is_tensor(getattr(batch, f.name))}
        assert shapes == {fixed[:2], (24,), (examples + 1, BRANCHES)}


@given(forests, packed_layouts, st.sampled_from(["plain", "window", "chunk", "softcap", "sinks", "dropout"]))
def test_dense_attention_equals_attention_by_segments(trees, layout, feature):
    batch = build_batch(trees, layout)
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 4, batch.tokens, 8), torch.randn(2, 1, 2, batch.tokens, 8)
    dropout = AttentionDropout(0.3, torch.rand(512) > 0.3, torch.randint(256, (4, batch.tokens)))
    options = {"window": 3, "chunk": 3, "softcap": 1.5, "sinks": torch.randn(4), "dropout": dropout}
    call = AttentionCall(batch.segments, 0.4, **{name: options[name] for name in options.keys() & {feature}})
    torch.testing.assert_close(dense_attention(query, key, value, call), plain_attention(query, key, value, call))


def test_copies_of_a_shared_prompt_are_bounded_where_attention_makes_them():
    trees = [Tree((TokenPath.of([7] * 49 + [token, 1]),)) for token in range(12)]
    assert list(map(len, split(trees, Packing(), 100))) == [12]
    assert list(map(len, split(trees, Packing(most_copies=3), 100))) == [6, 6]
