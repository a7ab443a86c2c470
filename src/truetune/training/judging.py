"""Evaluating on preferences as the model's run did: with its loss, and against its reference."""

from dataclasses import replace

from truetune.config import RunConfig
from truetune.config.defaults import for_objective
from truetune.config.groups.objective import DECLARED
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import objective_class
from truetune.runs.folder import RunFolder, run_behind
from truetune.runs.inputs import changed_start
from truetune.runs.setup import RunSetup


def judged_as_trained(setup: RunSetup, given: RunConfig) -> RunSetup:
    """Take the loss and the reference from the model's run, where the user's own settings leave them open."""
    if not setup.objective.compares:
        return setup
    run = run_behind(given.model.name)
    if run:
        setup = _with_its_loss(setup, given, run.config())
    if setup.objective.frozen is None:
        return setup
    if run:
        _check_reference_unchanged(setup, run)
    if setup.config.value("ref_model"):
        return setup
    return replace(setup, config=setup.config.updated(ref_model=_start_of(setup, run)))


def _with_its_loss(setup: RunSetup, given: RunConfig, earlier: RunConfig) -> RunSetup:
    name = earlier.objective.objective
    if not name or objective_class(name).rows != setup.objective.rows or given.objective.objective not in (None, name):
        return setup
    values = {setting: earlier.value(setting) for setting in DECLARED}
    values |= {setting: given.value(setting) for setting in given.changed(*DECLARED)}
    config = for_objective(setup.config.updated(**values), name)
    return replace(setup, config=config, data=replace(setup.data, objective=name))


def _check_reference_unchanged(setup: RunSetup, run: RunFolder) -> None:
    reference = setup.config.value("ref_model")
    if reference != run.config().value("ref_model"):
        return
    change = changed_start(run, "ref_model" if reference else "model")
    if change:
        raise InputError(
            f"The reference of {setup.spec.name} is not as it was: {change}.", remedy="Name a copy with `ref_model`."
        )


def _start_of(setup: RunSetup, run: RunFolder | None) -> str | None:
    """Return the model that this one was trained from, if that is known."""
    earlier = run.config().model if run else None
    if earlier and not earlier.from_scratch:
        if earlier.model_revision:
            notice(
                "reference_revision",
                f"The reference is {earlier.name} as it is now; the run used its revision {earlier.model_revision}.",
            )
        return earlier.name
    if setup.spec.adapter:
        return setup.spec.base
    notice(
        "no_reference",
        "There is no reference model, so rewards are the model's own log-probs.",
        remedy="Set `ref_model` for one.",
    )
    return None
