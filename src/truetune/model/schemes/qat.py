"""Quantisation-aware training: a model whose layers compute as its export will."""

from transformers import PreTrainedModel

from truetune.model.schemes.coverage import Coverage, coverage_of
from truetune.model.schemes.layers import TrainedLinear
from truetune.notices import notice


def qat_coverage(model: PreTrainedModel, scheme_name: str) -> Coverage:
    """Return what `qat` rounds in a plain model, which needs no weights, or refuse the model."""
    coverage = coverage_of(model, scheme_name)
    if coverage.unfit:
        count = len(coverage.unfit)
        text = f"{count:,} layers, such as {coverage.unfit[0]}, stay exact: their width does not suit {scheme_name}."
        notice("layers_unquantized", text, settings=["qat"])
    return coverage


def round_layers(model: PreTrainedModel, scheme_name: str) -> None:
    """Make a plain model compute under a scheme's rounding. Its weights stay as they are."""
    coverage = qat_coverage(model, scheme_name)
    for name in coverage.layers:
        TrainedLinear.adopt(model.get_submodule(name), coverage.scheme)
