"""Evaluating on preferences as the model's run did: with its loss, and against its reference."""

from dataclasses import replace

from truetune.config import RunConfig
from truetune.config.defaults import for_objective
from truetune.config.groups.objective import DECLARED
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import objective_class
from truetune.runs.folder import RunFolder, run_behind
from truetune.runs.inputs import as_started, changed_start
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
    reference = setup.config.value("ref_model")
    if run and reference == run.config().value("ref_model"):
        reference = _reference_of(run, setup.spec.name)
    return replace(setup, config=setup.config.updated(ref_model=reference or _base_of(setup)))


def _with_its_loss(setup: RunSetup, given: RunConfig, earlier: RunConfig) -> RunSetup:
    name = earlier.objective.objective
    if not name or objective_class(name).rows != setup.objective.rows or given.objective.objective not in (None, name):
        return setup
    values = {setting: earlier.value(setting) for setting in DECLARED}
    values |= {setting: given.value(setting) for setting in given.changed(*DECLARED)}
    config = for_objective(setup.config.updated(**values), name)
    return replace(setup, config=config, data=replace(setup.data, objective=name))


def _reference_of(run: RunFolder, name: str) -> str | None:
    """Return the reference that a run trained against: the one that it named, or else the model that it began on."""
    earlier = as_started(run.config(), run)
    role = "ref_model" if earlier.value("ref_model") else "model"
    change = changed_start(run, role, earlier)
    if change:
        raise InputError(f"The reference of {name} is not as it was: {change}.", remedy="Name a copy with `ref_model`.")
    start = earlier.model
    if role == "model" and start.from_scratch:
        return None
    if role == "model" and start.model_revision:
        text = f"The reference is {start.name} as it is now; the run used its revision {start.model_revision}."
        notice("reference_revision", text)
    return str(earlier.value(role))


def _base_of(setup: RunSetup) -> str | None:
    """Return an adapter's base, which is the reference where no run tells another."""
    if setup.spec.adapter:
        return setup.spec.base
    notice(
        "no_reference",
        "There is no reference model, so rewards are the model's own log-probs.",
        remedy="Set `ref_model` for one.",
    )
    return None
