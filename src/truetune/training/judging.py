"""Evaluating as the model's run did: with its loss on preferences, and against its reference or its teacher."""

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

_NAME_A_REFERENCE = "Name a copy with `ref_model`."


def judged_as_trained(setup: RunSetup, given: RunConfig) -> RunSetup:
    """Take the loss and the frozen model from the model's run, where the user's own settings name no others."""
    run = run_behind(given.model.name)
    teacher = setup.config.value("teacher_model")
    if run and teacher and teacher == run.config().value("teacher_model"):
        teacher = _as_it_was(run, "teacher_model", "Name a copy with `teacher_model`.")
        return replace(setup, config=setup.config.updated(teacher_model=teacher))
    if not setup.objective.compares:
        return setup
    if run:
        setup = _with_its_loss(setup, given, run.config())
    if setup.objective.frozen is None:
        return setup
    reference = setup.config.value("ref_model")
    if run and reference == run.config().value("ref_model"):
        reference = _reference_of(run)
    return replace(setup, config=setup.config.updated(ref_model=reference or _base_of(setup)))


def held_against(setup: RunSetup, reference: str | None) -> RunSetup:
    """Give a loss on preferences this reference, unless one is named. Two models compare only under the same one."""
    if not setup.objective.compares or setup.objective.frozen is None or setup.config.value("ref_model"):
        return setup
    return replace(setup, config=setup.config.updated(ref_model=reference))


def starting_model_of(run: RunFolder) -> str:
    """Return where the model is that a run started from, or refuse if it has changed and was not kept."""
    return _as_it_was(run, "model", "Name a copy of it first, as the baseline.")


def _with_its_loss(setup: RunSetup, given: RunConfig, earlier: RunConfig) -> RunSetup:
    name = earlier.objective.objective
    if not name or objective_class(name).rows != setup.objective.rows or given.objective.objective not in (None, name):
        return setup
    values = {setting: earlier.value(setting) for setting in DECLARED}
    values |= {setting: given.value(setting) for setting in given.changed(*DECLARED)}
    config = for_objective(setup.config.updated(**values), name)
    return replace(setup, config=config, data=replace(setup.data, objective=name))


def _reference_of(run: RunFolder) -> str | None:
    """Return the reference that a run trained against: the one that it named, or else the model that it began on."""
    config = run.config()
    if config.value("ref_model"):
        return _as_it_was(run, "ref_model", _NAME_A_REFERENCE)
    start = config.model
    if start.from_scratch:
        return None
    if start.model_revision:
        text = f"The reference is {start.name} as it is now; the run used its revision {start.model_revision}."
        notice("reference_revision", text)
    return _as_it_was(run, "model", _NAME_A_REFERENCE)


def _as_it_was(run: RunFolder, role: str, remedy: str) -> str:
    """Return where the model is that a run had in this role, or refuse if it has changed and was not kept."""
    earlier = as_started(run.config(), run)
    change = changed_start(run, role, earlier)
    if change:
        raise InputError(f"The {role} of {run.path} is not as it was: {change}.", remedy=remedy)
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
