"""A run's verdict: the starting model is assessed before the first step, and the result is held against that.

The starting model's assessment is kept in the run's folder, so a resumed run has it and no second model is loaded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from truetune import console, files, urls
from truetune.errors import RunError
from truetune.evaluation.assessment import Assessment
from truetune.evaluation.comparison import compare_assessments
from truetune.evaluation.rewards import NOTHING_SCORED
from truetune.evaluation.scores import Evaluation
from truetune.notices import notice
from truetune.reporting.verdict import NO_VERDICT, verdict_text
from truetune.runs.folder import RunFolder
from truetune.runs.verdicts import RESULT_SCORES, START_SCORES, VERDICT, write_verdict
from truetune.training.assessing import Assessor, TimeLimit, timed_evaluation
from truetune.training.run import Run

_SHARE_OF_THE_RUN = 0.05
_FEWEST_SECONDS = 2.0
_MOST_SECONDS = 120.0
_SPARE = 0.85  # of the allowance, since a pass that has begun runs to its end
_EXAMPLES_FOR_LONG_ANSWERS = 2000  # a count and not a time, since the length decides which answers have no stop
_STEP_COST = 3  # of an example in training, in passes without gradients


@dataclass(frozen=True)
class Ending:
    """The model that a run ends with."""

    step: int
    evaluation: Evaluation | None  # unless an earlier start of the run made it
    was_chosen: bool  # by the held-out rows, as the best checkpoint or by stopping early
    benchmarks: Evaluation


class RunVerdict:
    """Every rank makes each call. A run that does not train, or has nothing to be scored on, gets no verdict."""

    def __init__(self, run: Run, folder: RunFolder) -> None:
        self._run = run
        self._folder = folder
        self._baseline: Assessment | None = None

    def assess_start(self) -> Evaluation | None:
        """Call this before any weight changes. Returns the starting model's evaluation, if it has one."""
        run = self._run
        has_scores = run.has_held_out() or run.setup.config.evaluation.eval_tasks
        if not run.setup.plan.total_steps or not has_scores:
            return None
        stored = Assessment.read(self._folder.path / START_SCORES)
        if run.world.any(stored is None or stored.data_fingerprint != run.setup.data.fingerprint):
            self._baseline = self._measure_start()
        else:
            self._baseline = stored
        if self._baseline is None:
            return None
        return self._baseline.evaluation

    def give(self, ending: Ending) -> None:
        """Say and write the verdict on the model that the Trainer holds."""
        run = self._run
        if run.world.is_main:
            files.remove(self._folder.path / VERDICT)  # that of a shorter run
        if self._baseline is None:
            if run.setup.plan.total_steps and not run.has_held_out():
                console.say(str(NO_VERDICT))
            return
        evaluation = ending.evaluation or run.evaluation()
        evaluation.update(ending.benchmarks)
        training_seconds = sum(line.get("seconds", 0) for line in self._folder.metrics())
        limit = TimeLimit(_allowance(training_seconds))
        baseline = _renamed_like(self._baseline, evaluation)
        name = urls.as_url(self._folder.path.resolve())
        trained = self._trained_examples(ending.step)
        candidate = Assessor(run).as_candidate(name, evaluation, baseline, limit, trained)
        if not run.world.is_main:
            return
        candidate.write(self._folder.path / RESULT_SCORES)
        # The models that a run names may have moved, but they have not changed.
        verdict = compare_assessments(replace(baseline, definitions={}), candidate)
        if verdict is None:
            notice("no_verdict", "The run gets no verdict: no row has a score both before and after it.")
            return
        if ending.was_chosen:
            verdict["chosen_step"] = ending.step
        write_verdict(self._folder, verdict)
        console.say(verdict_text(verdict))

    def _measure_start(self) -> Assessment | None:
        run = self._run
        try:
            evaluation, seconds_a_row = timed_evaluation(run)
        except RunError as error:
            if error.notice.code != NOTHING_SCORED:
                raise
            notice("no_verdict", "The run gets no verdict: no reward function scored the starting model's answers.")
            return None
        evaluation.update(run.benchmark())
        plan = run.setup.plan
        examples = plan.batch_size * plan.total_steps
        limit = TimeLimit(_allowance(_STEP_COST * seconds_a_row * examples))
        name = urls.as_url(run.setup.config.model.name)
        long_answers = examples >= _EXAMPLES_FOR_LONG_ANSWERS
        baseline = Assessor(run).as_baseline(name, evaluation, limit, seconds_a_row, long_answers)
        if run.world.is_main:
            baseline.write(self._folder.path / START_SCORES)
        return baseline

    def _trained_examples(self, steps: int) -> Iterator[int]:
        """Yield the index of each example that these steps trained on. Of a stream, only its first rows are at hand."""
        setup = self._run.setup
        plan = setup.plan
        if setup.data.stream or (steps >= plan.steps_per_epoch and not plan.endless):
            yield from range(len(setup.data.train))
            return
        for step in range(1, steps + 1, plan.repeats):
            yield from plan.examples(step)


def _allowance(training_seconds: float) -> float:
    return _SPARE * min(max(_SHARE_OF_THE_RUN * training_seconds, _FEWEST_SECONDS), _MOST_SECONDS)


def _renamed_like(baseline: Assessment, evaluation: Evaluation) -> Assessment:
    """Give the baseline's rows today's origins: the files may have moved since, though their rows are the same."""
    before = baseline.evaluation.rows.values()
    if [row.group for row in before] != [row.group for row in evaluation.rows.values()]:
        return baseline
    rows = dict(zip(evaluation.rows, before, strict=True))
    return replace(baseline, evaluation=replace(baseline.evaluation, rows=rows))
