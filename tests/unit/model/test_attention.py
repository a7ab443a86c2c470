import pytest
import torch

from tests.helpers.kernel_cases import TREE_CASES, forest, inputs, with_gradients
from truetune.model.layers import attention


@pytest.mark.parametrize("options", [{"window": 20}, *TREE_CASES], ids=str)
def test_blocks_of_queries_give_what_the_whole_matrix_does(options, monkeypatch):
    given = inputs(forest(0), **options)
    whole = with_gradients(attention.plain_attention, *given)
    monkeypatch.setattr(attention, "_MOST_SCORES", 4000)
    torch.testing.assert_close(with_gradients(attention.plain_attention, *given), whole, rtol=1e-4, atol=1e-4)
