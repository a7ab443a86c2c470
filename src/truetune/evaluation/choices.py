"""Score several continuations of one prompt as branches of a tree, so that the prompt is computed once."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.core.tree import TokenPath, Tree

# A tree is never divided, and a model that cannot pack holds a copy of the prompt for each branch.
_MOST_BRANCHES = 16


class ScoringModel(Protocol):
    """What this needs of the Trainer."""

    def token_values(self, step: StepBatch, head: Head | None = None) -> list[Tensor]: ...


def branch_values(
    model: ScoringModel, choices: Sequence[Sequence[TokenPath]], origins: Sequence[str], head: Head | None = None
) -> list[list[Tensor]]:
    """Return, for each path of each prompt, its targets' log-probs or what `head` gives. Every rank makes the call."""
    trees = []
    owners = []
    for owner, paths in enumerate(choices):
        for start in range(0, len(paths), _MOST_BRANCHES):
            trees.append(Tree(tuple(paths[start : start + _MOST_BRANCHES])))
            owners.append(owner)
    step = StepBatch.of(trees, [origins[owner] for owner in owners])
    found: list[list[Tensor]] = [[] for _ in choices]
    for owner, tree, values in zip(owners, trees, model.token_values(step, head), strict=True):
        found[owner] += values.split([len(path.targets) for path in tree.paths])
    return found
