"""The passes that a run will make, for the start-up check to make them first."""

from truetune.core.batch import Fixed
from truetune.kernels.config import PassShapes
from truetune.runs.setup import ModelSetup

_FIXED_WIDTH_STEP = 128


def passes_of(setup: ModelSetup) -> PassShapes:
    """Describe the run's passes. `micro_batch_tokens` must be settled."""
    workload = setup.workload
    layout = setup.config.layout
    budget = layout.micro_batch_tokens or 0
    tokens = max(min(budget, workload.step_tokens), workload.largest)
    return PassShapes(
        longest=workload.longest,
        pass_tokens=-(-tokens // layout.context_parallel_size),
        dropout=setup.objective.dropout,
        packed_shape=_packed_shape(setup, budget) if layout.fixed_shapes else None,
        padded_shape=_padded_shape(setup, budget) if layout.fixed_shapes else None,
    )


def _packed_shape(setup: ModelSetup, budget: int) -> Fixed:
    """Return a width as near the budget as the examples allow: room for the largest, and for no more than a step."""
    workload = setup.workload
    width = max(min(budget, workload.step_examples * workload.largest), workload.largest)
    return Fixed(1, _rounded_up(width), workload.step_examples)


def _padded_shape(setup: ModelSetup, budget: int) -> Fixed:
    workload = setup.workload
    width = min(_rounded_up(workload.longest), setup.config.data.max_length or 0)
    rows = max(min(budget // width, workload.step_examples * workload.paths), workload.paths)
    return Fixed(rows, width, workload.step_examples)


def _rounded_up(width: int) -> int:
    return width + -width % _FIXED_WIDTH_STEP
