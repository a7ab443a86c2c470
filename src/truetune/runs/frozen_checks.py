"""Whether a teacher or a reference model can score a run's examples. No weights load."""

from typing import NamedTuple

from truetune.config import RunConfig
from truetune.errors import InputError
from truetune.model.spec import ModelSpec
from truetune.objectives.interfaces import FrozenSpec
from truetune.runs.models.images import check_sees_alike
from truetune.runs.models.reading import read_spec


class CheckedModel(NamedTuple):
    """A frozen model that has passed the checks."""

    spec: ModelSpec
    vocabulary: int  # rows of its head


def check_frozen(frozen: FrozenSpec, trained: ModelSpec, longest: int) -> CheckedModel:
    """Open the model that `frozen` names, and refuse one that does not match the trained model.

    `longest` is the most tokens that an example can have.
    """
    try:
        spec = read_spec(
            RunConfig.of(model=frozen.model, trust_remote_code=trained.trust_remote_code, num_train_epochs=0)
        )
    except InputError as error:
        raise InputError(f"{frozen.setting}: {str(error).removeprefix('model: ')}", settings=[frozen.setting]) from None
    if not spec.head.predicts_tokens:
        raise _refusal(frozen, "is a classifier, which gives no log-probs. Name a language model.")
    check_sees_alike(trained, spec, frozen.setting)
    limit = spec.position_limit
    if limit and longest > limit:
        reason = f"has {limit:,} positions, and examples reach {longest:,} tokens."
        raise _refusal(frozen, reason, remedy=f"Set `max_length={limit}` or less.")
    _check_tokens(frozen, spec.tokenizer.get_vocab(), trained.tokenizer.get_vocab(), trained.name)
    return CheckedModel(spec, spec.text_config.vocab_size)


def _check_tokens(frozen: FrozenSpec, theirs: dict[str, int], ours: dict[str, int], trained: str) -> None:
    """Log-probs can be compared although the trained model has more tokens. Whole distributions cannot."""
    if frozen.head:
        differing = theirs.items() ^ ours.items()
    else:
        differing = theirs.items() - ours.items()
    if not differing:
        return
    token, index = min(differing, key=lambda entry: entry[1])
    if frozen.head:
        raise _refusal(
            frozen,
            f"has another tokenizer than {trained} (they differ at token {index}, {token!r}), so their distributions "
            f"cannot be compared. Let it write the answers, with `truetune generate --model {frozen.model} --data ROWS "
            "--output_file F`, and train on F by SFT.",
        )
    raise _refusal(
        frozen,
        f"has another vocabulary than {trained} (its token {index} is {token!r}), "
        "so their log-probs cannot be compared.",
    )


def _refusal(frozen: FrozenSpec, reason: str, remedy: str = "") -> InputError:
    return InputError(f"{frozen.setting}: {frozen.model} {reason}", settings=[frozen.setting], remedy=remedy)
