"""The training loop: steps, evaluations, checkpoints and callbacks. It is a client of the Trainer."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from truetune import console
from truetune.core.step import StepBatch
from truetune.errors import InputError, Interrupted
from truetune.evaluation.scores import Evaluation
from truetune.notices import notice
from truetune.objectives.objective import FAILURE_METRICS, failure_handicap
from truetune.optim.schedules import learning_rate_schedule
from truetune.runs import checkpoints
from truetune.runs.checkpoint_writer import CheckpointWriter
from truetune.runs.checkpoints import Progress
from truetune.runs.folder import METRICS, TASK_METRICS, RunFolder
from truetune.training.hooks import Callback, asks_to_stop
from truetune.training.run import Run
from truetune.training.samples import record_samples
from truetune.training.sources import BadStream
from truetune.training.verdict import Ending, RunVerdict

_DEFAULT_CHECKPOINTS_KEPT = 2
_RECENT_STEPS = 20  # that the speed is measured over
_MOST_STEPS_ALL_SHOWN = 200


class Loop:
    """Trains one run, from its last checkpoint to its end."""

    def __init__(
        self, run: Run, folder: RunFolder, callbacks: Sequence[Callback], interrupted: Callable[[], bool]
    ) -> None:
        """The main rank's `callbacks` get each line of metrics. `interrupted` answers the same on every rank."""
        self.run = run
        self.trainer = run.trainer
        self.world = run.world
        self.config = run.setup.config
        self.plan = run.setup.plan
        self.objective = run.setup.objective
        self.folder = folder
        self.callbacks = callbacks
        self.interrupted = interrupted
        self.progress = Progress()
        self.checkpoints = CheckpointWriter(folder, run.world)
        self.saved_step = 0
        self.saved_at = time.monotonic()
        self.stopped_by_callback = False
        self.verdict = RunVerdict(run, folder)
        self._evaluations: dict[int, Evaluation] = {}  # the latest and the best, by their steps

    def train(self) -> Progress:
        """Resume if there is a checkpoint, train to the end, and leave the Trainer with the run's result."""
        with self.checkpoints:
            self._start()
            self._train_steps()
            self.checkpoints.finish()
        self._finish()
        return self.progress

    def _train_steps(self) -> None:
        total = self.plan.total_steps
        learning_rate = learning_rate_schedule(self.config.training, total)
        recent: deque[dict[str, float]] = deque(maxlen=_RECENT_STEPS)
        seconds_between_lines = 0 if total <= _MOST_STEPS_ALL_SHOWN else 5
        with console.progress("step", total, self.progress.step, every=seconds_between_lines) as advance:
            began = time.perf_counter()
            for step in self._remaining_steps():
                number = self.progress.step + 1
                metrics = self.trainer.train_step(step, self.objective, learning_rate(number))
                self.progress.step = number

                line = {"step": number, **metrics, "epoch": self.plan.epoch(number), **step.metrics}
                line["seconds"] = time.perf_counter() - began
                self._log(line)
                recent.append(line)
                advance(1, _describe(recent, total))

                self._after_step(source_ended=step.last)
                if self._stops_early():
                    break
                began = time.perf_counter()

    def ending(self) -> Ending:
        """Describe the model that `train` has left in the Trainer, and score it on `eval_tasks`."""
        benchmarks = self.run.benchmark()
        if benchmarks.metrics:
            self._report(benchmarks.metrics)
        step = self.progress.step
        keeps_best = self.config.evaluation.load_best_model_at_end
        had_a_choice = any(0 < line["step"] < step and "loss" not in line for line in self.folder.metrics())
        if keeps_best and self.progress.best_step:
            step = self.progress.best_step
        was_chosen = (keeps_best and had_a_choice) or self._out_of_patience()
        return Ending(step, self._evaluations.get(step), was_chosen, benchmarks)

    def _start(self) -> None:
        self.run.score_starting_model(self.interrupted)
        if self.interrupted():
            raise Interrupted("Stopped before the next step. The same command resumes.")
        at_start = self.verdict.assess_start()
        if self.folder.checkpoint_steps():
            self._resume()
        if self.world.is_main:
            self.folder.rewind(self.progress.step)
            if self.folder.uploads:
                self.folder.uploads.jobs.add(self.folder.uploads.send_run)
        if self.config.evaluation.eval_on_start and self.plan.total_steps and not self.progress.step:
            self._report(at_start.metrics if at_start else self.run.evaluate())
        elif at_start and self.config.evaluation.eval_tasks and not self.progress.step:
            self._report({name: value for name, value in at_start.metrics.items() if name.startswith(TASK_METRICS)})

    def _resume(self) -> None:
        self.progress = self.trainer.load_checkpoint(self.folder)
        self.saved_step = self.progress.step
        self.run.source.restore(self.progress.step, self.progress.source)
        best = self.progress.best_step
        if self.config.evaluation.load_best_model_at_end and best not in (None, *self.folder.checkpoint_steps()):
            notice(
                "best_checkpoint_gone", f"The best checkpoint, of step {best}, is gone; a later one takes its place."
            )
            self.progress.best_step = None
            self.progress.best_loss = None
        console.say(f"Resuming after step {self.progress.step:,}.")

    def _remaining_steps(self) -> Iterator[StepBatch]:
        """On an accelerator, the next step's batches are built while this one runs."""
        if self._out_of_patience():
            return
        numbers = range(self.progress.step + 1, self.plan.total_steps + 1)
        steps: Iterator[StepBatch | None] = map(self._fetch, numbers)
        if self.world.device.type == "cuda" and self.run.source.prefetches:
            steps = _prefetched(self._fetch, numbers, self.world.device)
        try:
            for step in steps:
                if step is None:
                    return
                yield step
        except BadStream as error:
            if self.progress.step != self.saved_step:
                self._save(self.progress.best_step, background=False)
            self.checkpoints.finish()
            text = f"{error.notice.text} The steps so far are saved, and the run can resume."
            raise InputError.from_notice(replace(error.notice, text=text)) from None

    def _fetch(self, number: int) -> StepBatch | None:
        step = self.run.source.step(number)
        if step is not None:
            self.trainer.prefetch(step)
        return step

    def _after_step(self, source_ended: bool) -> None:
        """Evaluate, write samples and save, where each is due."""
        evaluation = self.config.evaluation
        step = self.progress.step
        total = self.plan.total_steps
        if source_ended and step < total:
            notice("stream_ended", f"The stream ended after step {step:,} of {total:,}, before the schedule did.")
        last = step == total or source_ended or self.stopped_by_callback
        best_before = self.progress.best_step

        if evaluation.eval_steps:
            evaluation_due = step % evaluation.eval_steps == 0
        else:
            evaluation_due = self.plan.ends_epoch(step)
        if self.run.has_held_out() and (evaluation_due or last):
            self._evaluate()
        if evaluation.sample_steps:
            samples_due = step % evaluation.sample_steps == 0
        else:
            samples_due = evaluation_due
        if evaluation.sample_prompts and samples_due and not last:
            record_samples(self.run.setup, self.trainer, self.folder, step)

        ending = last or self.stopped_by_callback or self._out_of_patience()
        stopping = not ending and self.interrupted()
        self.checkpoints.check()
        if stopping or self._checkpoint_due(ending):
            self._save(best_before, background=not (ending or stopping))
        elif not ending and self._checkpoint_is_near():
            self.checkpoints.prepare(self.trainer.engine.state_blocks)
        if stopping:
            self.checkpoints.finish()
            raise Interrupted(f"Stopped after step {step:,} and saved. The same command resumes.")

    def _checkpoint_due(self, ending: bool) -> bool:
        """The last step's checkpoint lets a finished run go on."""
        save_steps = self.config.output.save_steps
        is_best = self.progress.best_step == self.progress.step
        if is_best and self.config.evaluation.load_best_model_at_end:
            return True
        if save_steps == 0:
            return False
        if is_best or ending:
            return True
        is_due = self.world.any(self.config.output.is_save_due(self.progress.step, time.monotonic() - self.saved_at))
        if is_due and self.checkpoints.is_behind(saves_by_time=save_steps is None):
            notice("checkpoints_left_out", "Checkpoints are left out while earlier ones are still on their way.")
            return False
        return is_due

    def _checkpoint_is_near(self) -> bool:
        """Return whether one is about to be written in the background. The last step's never is."""
        following = self.progress.step + 1
        if following == self.plan.total_steps:
            return False
        soon = 1.1 * (time.monotonic() - self.saved_at)
        return self.world.any(self.config.output.is_save_due(following, soon))

    def _stops_early(self) -> bool:
        if self.stopped_by_callback:
            notice("stopped_by_callback", f"A callback stopped the run after step {self.progress.step:,}.")
            return True
        if self._out_of_patience():
            text = f"Stopping early: the {self.objective.best_metric} was at step {self.progress.best_step}."
            notice("stopped_early", text, settings=["early_stopping_patience"])
            return True
        return False

    def _out_of_patience(self) -> bool:
        patience = self.config.evaluation.early_stopping_patience
        return patience is not None and self.progress.evaluations_since_best >= patience

    def _evaluate(self) -> None:
        evaluation = self.run.evaluation()
        metrics = evaluation.metrics
        self._report(metrics)
        progress = self.progress
        self._evaluations = {step: kept for step, kept in self._evaluations.items() if step == progress.best_step}
        self._evaluations[progress.step] = evaluation
        loss = self.objective.best_metric.as_loss(metrics)
        handicap = failure_handicap(metrics, progress.best_failures)
        if math.isfinite(loss) and (progress.best_loss is None or loss + handicap < progress.best_loss):
            progress.best_step = progress.step
            progress.best_loss = loss
            progress.best_failures = {name: metrics[name] for name in FAILURE_METRICS if name in metrics}
            progress.evaluations_since_best = 0
        else:
            progress.evaluations_since_best += 1

    def _save(self, best_before: int | None, background: bool) -> None:
        self.progress.source = self.run.source.state(self.progress.step)
        rotate = partial(self._rotate, best_before, self.progress.best_step)
        self.trainer.save_checkpoint(self.checkpoints, self.progress, rotate, background)
        self.saved_step = self.progress.step
        self.saved_at = time.monotonic()

    def _rotate(self, best_before: int | None, best: int | None) -> None:
        """The main rank's writer calls this, once the new checkpoint is committed."""
        output = self.config.output
        if best_before and best_before != best and output.save_steps and best_before % output.save_steps:
            checkpoints.discard(self.folder, best_before)  # it was kept only for being the best
        limit = output.save_total_limit
        if limit is None and not output.save_steps:
            limit = _DEFAULT_CHECKPOINTS_KEPT
        checkpoints.rotate(self.folder, limit, best)

    def _finish(self) -> None:
        if self.plan.total_steps:
            self._choose_result()
        else:
            self._evaluate()
        if self.run.has_held_out("test"):
            self._report(self.run.evaluate("test"))
        if self.world.is_main:
            self.folder.forget_samples(self.progress.step)
        record_samples(self.run.setup, self.trainer, self.folder, self.progress.step)

    def _choose_result(self) -> None:
        best = self.progress.best_step
        if not best or best == self.progress.step:
            return
        metric = self.objective.best_metric
        if self.config.evaluation.load_best_model_at_end:
            self.trainer.load_checkpoint(self.folder, best)
            console.say(f"The result is the model after step {best:,}, which had the {metric}.")
        elif self.folder.checkpoint(best).is_dir():
            text = f"The result is the last model. The {metric} was {self.folder.checkpoint(best)}'s."
            notice("result_not_best", text, settings=["load_best_model_at_end"])

    def _report(self, metrics: dict[str, float]) -> None:
        self._log({"step": self.progress.step} | metrics)
        listed = "  ".join(f"{name} {value:.6g}" for name, value in metrics.items())
        console.say(f"step {self.progress.step:,}  {listed}")

    def _log(self, line: dict[str, float]) -> None:
        if self.world.is_main:
            self.folder.append(METRICS, line)
        if self.world.any(asks_to_stop(self.callbacks, line)):
            self.stopped_by_callback = True


def _describe(recent: deque[dict[str, float]], total_steps: int) -> str:
    """Word the latest step for the progress bar."""
    line = recent[-1]
    if "reward" in line:  # GRPO's loss stays near 0
        gist = f"reward {line['reward']:.4f}  length {line['completion_length']:,.1f}"
    elif "accuracy" in line:
        gist = f"loss {line['loss']:.4f}  accuracy {line['accuracy']:.2f}"
    else:
        gist = f"loss {line['loss']:.4f}"
    seconds = sum(entry["seconds"] for entry in recent)
    speed = sum(entry["tokens"] for entry in recent) / seconds
    left = console.duration(seconds / len(recent) * (total_steps - line["step"]))
    return f"{gist}  {speed:,.0f} tokens/s  {left} left"


def _prefetched(
    fetch: Callable[[int], StepBatch | None], numbers: range, device: torch.device
) -> Iterator[StepBatch | None]:
    """Fetch in another thread, one step ahead."""
    if not numbers:
        return
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        current = pool.submit(fetch, numbers[0])
        for number in numbers[1:]:
            following = pool.submit(fetch, number)
            yield current.result()
            current = following
        yield current.result()
