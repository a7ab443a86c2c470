"""Optuna's part: the next trial's settings, and whether a trial is worth going on with.

A study is rebuilt from the sweep's record for each question. So there is one stored format, and a sweep that was
resumed goes on as one that never stopped.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from truetune.sweeps.record import SweepRecord, Trial
from truetune.sweeps.space import Dimension, Value

_RANDOM_TRIALS = 4  # before the sampler learns from results
_TRIALS_BEFORE_PRUNING = 3
_GUIDED_DRAWS = 5
_DRAWS = 500  # for settings that no trial has had; after that, there are none
_DIGITS = 3
_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


def next_settings(record: SweepRecord, seed: int) -> dict[str, Value] | None:
    """Return values that no trial has had yet, or None if all have been tried."""
    tried = [trial.settings for trial in record.trials]
    with _study(record, record.trials) as study:
        for draw in range(_DRAWS):
            own_seed = (seed + _DRAWS * len(tried) + draw) % 2**32
            if draw < _GUIDED_DRAWS:
                study.sampler = optuna.samplers.TPESampler(
                    seed=own_seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True
                )
            else:
                study.sampler = optuna.samplers.RandomSampler(own_seed)
            asked = study.ask(_distributions(record.space))
            settings = {each.name: _rounded(each, asked.params[each.name]) for each in record.space}
            if settings not in tried:
                return settings
            study.tell(asked, state=TrialState.FAIL)
    return None


def is_behind(record: SweepRecord, trial: Trial) -> bool:
    """Return whether a trial's best so far is worse than the finished trials' median, at its latest evaluation."""
    with _study(record, [other for other in record.trials if other.status == "finished"]) as study:
        study.add_trial(_frozen(record, trial))
        return bool(optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING).prune(study, study.trials[-1]))


@contextmanager
def _study(record: SweepRecord, trials: Sequence[Trial]) -> Iterator[optuna.Study]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        study = optuna.create_study(direction="minimize")
        study.add_trials([_frozen(record, trial) for trial in trials])
        yield study
    finally:
        optuna.logging.set_verbosity(verbosity)


def _frozen(record: SweepRecord, trial: Trial) -> FrozenTrial:
    value = None
    if trial.status == "finished" and trial.value is not None:
        value = record.as_loss(trial.value)
    return optuna.trial.create_trial(
        state=_STATES[trial.status],
        value=value,
        params=trial.settings,
        distributions=_distributions(record.space),
        intermediate_values=dict(enumerate(map(record.as_loss, trial.curve))),
    )


def _distributions(space: Sequence[Dimension]) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for each in space:
        if not each.is_range:
            distributions[each.name] = CategoricalDistribution(each.values)
        elif each.is_whole:
            distributions[each.name] = IntDistribution(int(each.ends[0]), int(each.ends[1]), log=each.is_log)
        else:
            distributions[each.name] = FloatDistribution(*each.ends, log=each.is_log)
    return distributions


def _rounded(dimension: Dimension, value: Value) -> Value:
    """Keep the digits that a person would type. A narrow range, such as 0.99..0.999, needs more of them."""
    if not dimension.is_range or not isinstance(value, float):
        return value
    low, high = dimension.ends
    digits = _DIGITS
    while (high - low) * 10 ** (digits - _DIGITS + 1) < max(abs(low), abs(high)):
        digits += 1
    return min(max(float(f"{value:.{digits}g}"), low), high)
