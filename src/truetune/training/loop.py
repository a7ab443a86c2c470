"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from truetune import console
from truetune.config.resolved import resolve
from truetune.core.step import StepBatch
from truetune.errors import InputError, Interrupted, first_line
from truetune.inference.samples import encode_prompts, write_samples
from truetune.optim.schedules import ScheduleConfig, learning_rate_schedule
from truetune.runs import checkpoints
from truetune.runs.checkpoints import Progress
from truetune.runs.folder import METRICS, SAMPLES, RunFolder, evaluation_loss
from truetune.training.hooks import Callback, asks_to_stop
from truetune.training.run import Run
from truetune.training.sources import BadStream

Value = TypeVar("Value")
_SECONDS_BETWEEN_SAVES = 600
_DEFAULT_CHECKPOINTS_KEPT = 2
_LONGEST_SAMPLE_PROMPT = 4096  # of those from the data. A longer one's cache may need more memory than training did.
_FEWEST_SAMPLE_TOKENS, _SECONDS_A_SAMPLE_TOKEN = 8, 3


class Loop:
    def __init__(
        self, run: Run, folder: RunFolder, callbacks: Sequence[Callback], interrupted: Callable[[], bool]
    ) -> None:
        """The main rank's `callbacks` get each line of metrics."""
        self.run, self.folder, self.callbacks, self.interrupted = run, folder, callbacks, interrupted
        self.settings, self.plan = run.setup.settings, run.setup.plan
        self.trainer, self.world = run.trainer, run.world
        self.learning_rate = learning_rate_schedule(resolve(ScheduleConfig, self.settings), self.plan.total_steps)
        self.progress = Progress(loss_scale=self.trainer.loss_scale)
        self.saved_at = time.monotonic()
        self.stopped_by_callback = False
        lowest = "lowest eval_cross_entropy" if self.settings.loss_type else "lowest eval_loss"
        self.best_is = "highest eval_reward" if self.settings.objective == "grpo" else lowest

    def train(self) -> Progress:
        self._start()
        total, objective = self.plan.total_steps, self.run.setup.objective
        recent: deque[dict[str, Any]] = deque(maxlen=20)
        with console.progress("step", total, self.progress.step, every=0 if total <= 200 else 5) as advance:
            began = time.perf_counter()
            for step in self._remaining_steps():
                number = self.progress.step + 1
                metrics = self.trainer.train_step(step, objective, self.learning_rate(number))
                self.progress.step = number
                line = {"step": number, **metrics, "epoch": self.plan.epoch(number), **step.metrics}
                recent.append(line | {"seconds": time.perf_counter() - began})
                self._log(recent[-1])
                advance(1, _describe(recent, total))
                if step.last and number < total:
                    console.notice(f"The stream ended after step {number:,} of {total:,}, before the schedule did.")
                self._between_steps(step.last)
                if self.stopped_by_callback:
                    console.notice(f"A callback stopped the run after step {number:,}.")
                    break
                if self._out_of_patience():
                    console.notice(f"Stopping early: the {self.best_is} was at step {self.progress.best_step}.")
                    break
                began = time.perf_counter()
        self._finish()
        return self.progress

    def _start(self) -> None:
        reference = self.trainer.reference
        reference.compute(self.trainer.passes, self.interrupted)  # while the model is as it started
        if self.world.is_main:
            reference.save(self.folder.path)
        if self.interrupted():
            raise Interrupted("Stopped before the next step. The same command resumes.")
        if self.folder.checkpoint_steps():
            self.progress = checkpoints.load_latest(self.folder, self.trainer.engine)
            saved = self.folder.checkpoint_steps()
            self.trainer.steps, self.trainer.loss_scale = self.progress.step, self.progress.loss_scale
            self.run.source.restore(self.progress.step, self.progress.source)
            if self.progress.best_step not in (None, *saved) and self.settings.load_best_model_at_end:
                console.notice(
                    f"The best checkpoint, of step {self.progress.best_step}, is gone; a later one takes its place."
                )
                self.progress.best_step = self.progress.best_loss = None
            console.say(f"Resuming after step {self.progress.step:,}.")
        if self.world.is_main:
            self.folder.rewind(self.progress.step)
        if self.settings.eval_on_start and self.plan.total_steps and not self.progress.step:
            self._report(self.run.evaluate())

    def _remaining_steps(self) -> Iterator[StepBatch]:
        """On an accelerator, the next step's batches are built while this one runs."""
        numbers = range(self.progress.step + 1, 0 if self._out_of_patience() else self.plan.total_steps + 1)

        def fetch(number: int) -> StepBatch | None:
            if (step := self.run.source.step(number)) is not None:
                self.trainer.passes.micro_batches(step)
            return step

        ahead = self.world.device.type == "cuda" and self.run.source.prefetches
        try:
            for step in _prefetched(fetch, numbers, self.world.device) if ahead else map(fetch, numbers):
                if step is None:
                    return
                yield step
        except BadStream as fault:
            if self.world.any(self.progress.step not in (0, *self.folder.checkpoint_steps())):
                self._save(self.progress.best_step)
            raise InputError(f"{fault} The steps so far are saved, and the run can resume.") from None

    def _between_steps(self, ran_out: bool) -> None:
        settings, step = self.settings, self.progress.step
        last = step == self.plan.total_steps or ran_out or self.stopped_by_callback
        best_before = self.progress.best_step
        evaluation_due = step % settings.eval_steps == 0 if settings.eval_steps else self.plan.ends_epoch(step)
        if self.run.evaluates and (evaluation_due or last):
            self._evaluate()
        samples_due = step % settings.sample_steps == 0 if settings.sample_steps else evaluation_due
        if settings.sample_prompts and samples_due and not last:
            self._sample()

        ending = last or self.stopped_by_callback or self._out_of_patience()
        stopping = not ending and self.interrupted()
        if settings.save_steps is None:  # the last one lets a finished run go on
            due = ending or self.world.any(time.monotonic() - self.saved_at > _SECONDS_BETWEEN_SAVES)
        else:
            due = bool(settings.save_steps) and (step % settings.save_steps == 0 or ending)
        keeps_best = settings.load_best_model_at_end or (settings.save_steps != 0 and not ending)
        if due or stopping or (keeps_best and self.progress.best_step == step):
            self._save(best_before)
        if stopping:
            raise Interrupted(f"Stopped after step {step:,} and saved. The same command resumes.")

    def _evaluate(self) -> None:
        progress = self.progress
        loss = evaluation_loss(self._report(self.run.evaluate()))
        if math.isfinite(loss) and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_step, progress.best_loss, progress.evaluations_since_best = progress.step, loss, 0
        else:
            progress.evaluations_since_best += 1

    def _out_of_patience(self) -> bool:
        patience = self.settings.early_stopping_patience
        return patience is not None and self.progress.evaluations_since_best >= patience

    def _save(self, best_before: int | None) -> None:
        settings, best = self.settings, self.progress.best_step
        self.progress.source = self.run.source.state(self.progress.step)
        checkpoints.save_checkpoint(self.folder, self.trainer.engine, self.progress)
        self.saved_at = time.monotonic()
        if not self.world.is_main:
            return
        if best_before and best_before != best and settings.save_steps and best_before % settings.save_steps:
            checkpoints.discard(self.folder, best_before)  # it was kept only for being the best
        limit = settings.save_total_limit or (None if settings.save_steps else _DEFAULT_CHECKPOINTS_KEPT)
        checkpoints.rotate(self.folder, limit, best)

    def _finish(self) -> None:
        best = self.progress.best_step
        if not self.plan.total_steps:
            self._evaluate()
        elif self.settings.load_best_model_at_end and best and best != self.progress.step:
            checkpoints.load_checkpoint(self.folder, self.trainer.engine, best)
            console.say(f"The result is the model after step {best:,}, which had the {self.best_is}.")
        elif best and best != self.progress.step and self.folder.checkpoint(best).is_dir():
            console.notice(f"The result is the last model. The {self.best_is} was {self.folder.checkpoint(best)}'s.")
        if "test" in self.run.held_out:
            self._report(self.run.evaluate("test"))
        if self.world.is_main:
            self.folder.forget_samples(self.progress.step)
        self._sample()

    def _sample(self) -> None:
        """Continue the user's prompts, or else a few from the data, for the report."""
        setup, scorer = self.run.setup, self.trainer.engine.scorer
        asked = encode_prompts(setup.tokenizer, self.settings.sample_prompts, chat=setup.data.objective != "pretrain")
        if scorer.classifies:
            if asked:
                console.notice("sample_prompts is ignored: a reward model writes no text.")
            return
        if scorer.sharded and asked:
            console.notice("sample_prompts is ignored: no rank holds the whole model. Use truetune chat.")
        if scorer.sharded or not self.world.is_main:
            return
        prompts, length = asked, self.settings.sample_max_new_tokens
        if not asked:  # generating is slow, so a short run gets a short sample
            seconds = sum(line.get("seconds", 0) for line in self.folder.metrics())
            tokens = max(_FEWEST_SAMPLE_TOKENS, int(seconds / _SECONDS_A_SAMPLE_TOKEN))
            tokens = max(tokens, length) if self.settings.changed("sample_max_new_tokens") else tokens
            short = [prompt for prompt in setup.data.sample_prompts if len(prompt) <= _LONGEST_SAMPLE_PROMPT]
            prompts, length = short[: max(tokens // length, 1)], min(length, tokens)
        for sample in self._answers(prompts, length) if prompts else ():
            self.folder.append(SAMPLES, {"step": self.progress.step} | sample)
            if asked:
                console.say(f"sample at step {self.progress.step:,}: {sample['prompt']}{sample['answer']}")

    def _answers(self, prompts: list[list[int]], length: int) -> list[dict[str, str]]:
        """The last ones come before the save, and are not worth the training."""
        setup, scorer = self.run.setup, self.trainer.engine.scorer
        stops, fast = setup.data.stop_token_ids, self.settings.fast_paths
        try:
            with scorer.plain_model() as model:
                return write_samples(model, setup.tokenizer, prompts, length, stops, scorer.plan.vision, fast)
        except (RuntimeError, MemoryError) as error:
            console.notice(f"No sample answers were written: {first_line(error)}")
            return []

    def _report(self, metrics: dict[str, float]) -> dict[str, float]:
        self._log({"step": self.progress.step} | metrics)
        console.say(f"step {self.progress.step:,}  " + "  ".join(f"{k} {v:.6g}" for k, v in metrics.items()))
        return metrics

    def _log(self, line: dict[str, Any]) -> None:
        if self.world.is_main:
            self.folder.append(METRICS, line)
        self.stopped_by_callback |= self.world.any(asks_to_stop(self.callbacks, line))


def _describe(recent: deque[dict[str, Any]], total_steps: int) -> str:
    line, seconds = recent[-1], sum(entry["seconds"] for entry in recent)
    speed = sum(entry["tokens"] for entry in recent) / seconds
    left = console.duration(seconds / len(recent) * (total_steps - line["step"]))
    accuracy = f"  accuracy {line['accuracy']:.2f}" if "accuracy" in line else ""
    gist = f"loss {line['loss']:.4f}{accuracy}"
    if "reward" in line:  # GRPO's loss stays near 0
        gist = f"reward {line['reward']:.4f}  length {line['completion_length']:,.1f}"
    return f"{gist}  {speed:,.0f} tokens/s  {left} left"


def _prefetched(fetch: Callable[[int], Value], numbers: range, device: torch.device) -> Iterator[Value]:
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        coming = deque(pool.submit(fetch, number) for number in numbers[:1])
        for number in numbers[1:]:
            coming.append(pool.submit(fetch, number))
            yield coming.popleft().result()
        yield from (future.result() for future in coming)
