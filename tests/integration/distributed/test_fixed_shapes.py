"""Fixed shapes: the same curve, and nothing new for an ahead-of-time compiler after the first pass."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import truetune
from tests.helpers.layout_runs import LORA, TENSOR, Runs, assert_same_run
from truetune.model.scorer import Scorer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("shapes"))


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.seen.add((operation, *(leaf.shape for leaf in tree_leaves(arguments) if torch.is_tensor(leaf))))
        return operation(*arguments, **keywords or {})


@pytest.fixture
def passes(monkeypatch):
    """The operations of each training pass, with the shapes that they were given."""
    found, forward = [], Scorer.forward

    def recorded(scorer, batch, *arguments, **keywords):
        if not (scorer.training and batch.request.real):
            return forward(scorer, batch, *arguments, **keywords)
        with Shapes() as shapes:
            scores = forward(scorer, batch, *arguments, **keywords)
        found.append(frozenset(shapes.seen))
        return scores

    monkeypatch.setattr(Scorer, "forward", recorded)
    return found


@pytest.mark.parametrize(
    ("model", "objective", "more"),
    [("gpt2", "sft", LORA), ("llama", "dpo", {}), ("llama", "kto", {"packing": False})],
)
def test_the_same_curve_from_one_set_of_shapes(runs, passes, model, objective, more):
    expected = runs.alone(model, objective, **more)
    assert len(set(passes[1:])) > 1
    passes.clear()
    assert_same_run(truetune.train(**runs.settings(model, objective, fixed_shapes=True, **more)), expected)
    assert len(passes) >= 3 and len(set(passes[1:])) == 1  # the first also makes dropout's pool


def test_fixed_shapes_with_tensor_parallel(runs):
    runs.check(2, TENSOR | {"fixed_shapes": True}, "gpt2", "sft", **LORA)


def test_neuron_without_its_package_names_the_way_out(runs):
    with pytest.raises(truetune.InputError, match=r"torch-neuronx.*fixed_shapes=True"):
        truetune.train(**runs.settings("llama", "sft", device="neuron"))
