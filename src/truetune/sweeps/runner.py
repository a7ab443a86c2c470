"""Runs a sweep's trials, and keeps its record up to date."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from truetune import api, console, storage
from truetune.config import RunConfig, build_config
from truetune.config.groups.objective import DECLARED
from truetune.errors import InputError, Interrupted, TruetuneError
from truetune.notices import notice
from truetune.reporting.metrics import format_value
from truetune.results import TrainResult
from truetune.runs.folder import TASK_METRICS, Line, RunFolder
from truetune.sweeps import search
from truetune.sweeps.places import Place, train_in_workers
from truetune.sweeps.record import SweepRecord, Trial
from truetune.sweeps.report import described

_SAME_UNDER_ANY_LOSS = ("eval_accuracy", "eval_cross_entropy")


class SweepRunner:
    """Each place takes the next trial as soon as it is free."""

    def __init__(self, base: RunConfig, record: SweepRecord, folder: Path, trials: int, prunes: bool) -> None:
        self._base = base
        self._record = record
        self._folder = folder
        self._trials = trials
        self._prunes = prunes
        self._lock = threading.Lock()  # over the record
        self._unfinished = [trial for trial in record.trials if trial.status == "running"]
        self._is_stopping = False

    def run(self, places: list[Place]) -> None:
        if len(places) == 1:
            self._take_trials(None)
            return
        console.say(f"{len(places)} trials run at a time. Each prints into its log in {self._folder}.")
        with ThreadPoolExecutor(len(places)) as pool:
            try:
                for future in [pool.submit(self._take_trials, place) for place in places]:
                    future.result()
            finally:
                self._is_stopping = True  # on Ctrl-C, the workers get it too, and save

    def _take_trials(self, place: Place | None) -> None:
        try:
            while not self._is_stopping:
                trial = self._next_trial()
                if trial is None:
                    return
                self._run_trial(trial, place)
        except BaseException:
            self._is_stopping = True
            raise

    def _next_trial(self) -> Trial | None:
        record = self._record
        with self._lock:
            if self._unfinished:
                return self._unfinished.pop(0)
            if len(record.trials) >= self._trials:
                return None
            settings = search.next_settings(record, self._base.training.seed)
            if settings is None:
                notice("all_tried", f"The sweep ends after {len(record.trials)} trials: every choice has been tried.")
                return None
            record.trials.append(Trial(len(record.trials) + 1, settings))
            record.write(self._folder)
            return record.trials[-1]

    def _run_trial(self, trial: Trial, place: Place | None) -> None:
        console.say(f"Trial {trial.number} of {self._trials}: {described(trial)}")
        run = RunFolder(self._folder / trial.name)
        callback = partial(self._should_prune, trial, run)
        try:
            config = self._config_of(trial, run)
            if place is None:
                api.train(config, callbacks=[callback])
            else:
                log = self._folder / f"{trial.name}.log"
                train_in_workers(config, place, callback, log)
                storage.publish(log)
        except Interrupted:
            raise
        except TruetuneError as error:
            self._note_failure(trial, error)
        else:
            self._note_result(trial, run)

    def _config_of(self, trial: Trial, run: RunFolder) -> RunConfig:
        name = f"{self._base.output.run_name or self._folder.name}-{trial.name}"
        return build_config(self._base, **trial.settings, output_dir=str(run.path), run_name=name)

    def _should_prune(self, trial: Trial, run: RunFolder, line: Line) -> bool:
        if not line["step"] or not _is_evaluation(line):
            return False
        with self._lock:
            self._read_curve(trial, run)
            is_last = line["step"] >= run.state().total_steps
            return self._prunes and not is_last and search.is_behind(self._record, trial)

    def _read_curve(self, trial: Trial, run: RunFolder) -> None:
        """Read it from the run's log, which also has the evaluations before a resume."""
        record = self._record
        lines = [line for line in run.metrics() if line["step"] and _is_evaluation(line)]
        record.metric = record.metric or self._default_metric(run, lines[-1])
        comes_at_the_end = record.metric.startswith(TASK_METRICS) and self._base.evaluation.eval_tasks
        if not comes_at_the_end:
            _check_given(record.metric, lines[-1])
        trial.curve = [line[record.metric] for line in lines if math.isfinite(line.get(record.metric, math.nan))]

    def _default_metric(self, run: RunFolder, line: Line) -> str:
        if "eval_reward" in line:
            return "eval_reward"
        objective = run.config().objective_for()
        if objective.has_labels:
            return "eval_accuracy"
        own = objective.best_metric.name
        of_the_loss = [each.name for each in self._record.space if each.name in (*DECLARED, "objective")]
        if own != "eval_loss" or not of_the_loss:
            return own
        metric = next((name for name in _SAME_UNDER_ANY_LOSS if name in line), own)
        text = f"{of_the_loss[0]} changes what eval_loss measures. The trials are ranked by {metric}."
        notice("sweep_changes_loss", text, remedy="`metric` names another, and `reward_funcs` can score answers.")
        return metric

    def _note_result(self, trial: Trial, run: RunFolder) -> None:
        result = TrainResult.read(run)
        was_pruned = result.steps < run.state().total_steps and any(
            record.code == "stopped_by_callback" for record in run.state().notices
        )
        with self._lock:
            self._read_curve(trial, run)
            metric = str(self._record.metric)
            scores = result.eval or {}
            _check_given(metric, scores)
            value = scores[metric]
            if math.isfinite(value):
                trial.value = value
                trial.loss = scores.get("eval_loss", 0.0)
                trial.status = "pruned" if was_pruned else "finished"
            else:
                trial.status = "failed"
                trial.error = f"Its {metric} is not finite."
            self._record.write(self._folder)
        console.say(f"Trial {trial.number} is {trial.status}: {metric} {format_value(value)}.")

    def _note_failure(self, trial: Trial, error: TruetuneError) -> None:
        """One trial may diverge, or not fit. Bad input before any has worked would fail them all."""
        with self._lock:
            if isinstance(error, InputError) and not self._record.ranked():
                raise error
            trial.status = "failed"
            trial.error = error.notice.text
            self._record.write(self._folder)
        notice("trial_failed", f"Trial {trial.number} failed, and the sweep goes on: {trial.error}")


def _is_evaluation(line: Line) -> bool:
    """Return whether a line has the held-out rows' metrics. Those of `eval_tasks` have a line of their own."""
    return any(name.startswith("eval_") and not name.startswith(TASK_METRICS) for name in line)


def _check_given(metric: str, evaluation: Line) -> None:
    if metric not in evaluation:
        offered = ", ".join(name for name in evaluation if name != "step")
        raise InputError(f"The trials give no {metric}. They give {offered}.", code="no_such_metric")
