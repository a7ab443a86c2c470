"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from truetune import console
from truetune.errors import Interrupted, RunError
from truetune.inference.samples import encode_prompts, write_samples
from truetune.optim.schedules import learning_rate_schedule
from truetune.runs import checkpoints
from truetune.runs.checkpoints import Progress
from truetune.runs.folder import METRICS, SAMPLES, RunFolder
from truetune.training.steps import StepBatch
from truetune.training.trainer import Trainee

_SECONDS_BETWEEN_SAVES = 600
_DEFAULT_CHECKPOINTS_KEPT = 2
_ROWS_NAMED = 16
_FEWEST_SAMPLE_TOKENS, _SECONDS_A_SAMPLE_TOKEN = 8, 3


class Loop:
    def __init__(
        self,
        trainee: Trainee,
        folder: RunFolder,
        track: Callable[[dict[str, Any]], None],
        should_stop: Callable[[], bool],
    ) -> None:
        self.trainee, self.folder, self.track, self.should_stop = trainee, folder, track, should_stop
        self.settings, self.plan = trainee.job.settings, trainee.job.plan
        self.engine, self.world = trainee.engine, trainee.world
        self.learning_rate = learning_rate_schedule(self.settings, self.plan.total_steps)
        self.progress = Progress()
        self.saved_at = time.monotonic()

    def run(self) -> Progress:
        self._start()
        total = self.plan.total_steps
        recent: deque[dict[str, Any]] = deque(maxlen=20)
        with console.progress("step", total, self.progress.step, every=0 if total <= 200 else 5) as advance:
            began = time.perf_counter()
            for work in self._remaining_work():
                line = self._step(work) | {"seconds": time.perf_counter() - began}
                self._log(line)
                recent.append(line)
                advance(1, _describe(recent, total))
                self._between_steps()
                if self._out_of_patience():
                    console.notice(f"Stopping early: eval_loss was lowest at step {self.progress.best_step}.")
                    break
                began = time.perf_counter()
        self._finish()
        return self.progress

    def _start(self) -> None:
        self.trainee.complete_references(self.should_stop)
        if self.world.is_main:
            self.trainee.references.save(self.folder.path)
        if self.should_stop():
            raise Interrupted("Stopped before the next step. The same command resumes.")
        if saved := self.folder.checkpoint_steps():
            self.progress = checkpoints.load_checkpoint(self.folder, self.engine, saved[-1])
            if self.progress.best_step not in (None, *saved) and self.settings.load_best_model_at_end:
                console.notice(
                    f"The best checkpoint, of step {self.progress.best_step}, is gone; a later one takes its place."
                )
                self.progress.best_step = self.progress.best_loss = None
            console.say(f"Resuming after step {self.progress.step:,}.")
        if self.world.is_main:
            self.folder.rewind(self.progress.step)

    def _remaining_work(self) -> Iterator[StepBatch]:
        """Each step's batches. On an accelerator, the next step's are built while this one runs."""
        steps = range(self.progress.step + 1, 0 if self._out_of_patience() else self.plan.total_steps + 1)

        def gather(step: int) -> StepBatch:
            return self.trainee.stepper.gather(self.trainee.train, self.plan.examples(step))

        if self.world.device.type != "cuda" or not steps:
            yield from map(gather, steps)
            return
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(self.world.device,)) as pool:
            coming = pool.submit(gather, steps[0])
            for step in steps[1:]:
                ready, coming = coming, pool.submit(gather, step)
                yield ready.result()
            yield coming.result()

    def _step(self, work: StepBatch) -> dict[str, Any]:
        step = self.progress.step + 1
        figures, scale = self._gradients(work, step)
        limit, rate = self.settings.max_grad_norm, self.learning_rate(step)
        clip = min(1.0, limit / (figures["grad_norm"] + 1e-6)) if limit else 1.0
        self.engine.update(rate, clip / scale)
        self.progress.step = step
        if step == 1 and self.world.is_main:  # this step's examples were their own reference
            self.trainee.references.save(self.folder.path)
        return {
            "step": step,
            **figures,
            "learning_rate": rate,
            "epoch": round(step / self.plan.steps_per_epoch, 4),
            "tokens": sum(tree.size for tree in work.trees),
            "trained_tokens": sum(tree.target_count for tree in work.trees),
        }

    def _gradients(self, work: StepBatch, step: int) -> tuple[dict[str, float], float]:
        """The step's figures, and the factor that its gradients carry. An fp16 overflow repeats the step."""
        scaled, loss_scale = self.settings.precision == "fp16", self.progress.loss_scale
        while True:
            scale = loss_scale.value if scaled else 1.0
            self.engine.scorer.dropout.step = step
            # For what keyed dropout does not reach. Ranks that share examples must draw alike.
            torch.manual_seed(hash((self.settings.seed, step, self.world.data_rank)) % 2**63)
            figures = self.trainee.stepper.backward(work, scale)
            if math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"]):
                if scaled:
                    loss_scale.held()
                return figures, scale
            self.engine.discard_gradients()
            if scale <= 1 or not math.isfinite(figures["loss"]):
                raise RunError(_not_finite(work, step, figures))
            loss_scale.overflowed()

    def _between_steps(self) -> None:
        settings, step = self.settings, self.progress.step
        last = step == self.plan.total_steps
        best_before = self.progress.best_step
        evaluation_due = step % (settings.eval_steps or self.plan.steps_per_epoch) == 0
        if "eval" in self.trainee.held_out and (evaluation_due or last):
            self._evaluate()
        samples_due = step % settings.sample_steps == 0 if settings.sample_steps else evaluation_due
        if settings.sample_prompts and samples_due and not last:
            self._sample()

        ending = last or self._out_of_patience()
        stopping = not ending and self.should_stop()
        if settings.save_steps is None:
            due = not ending and self.world.any(time.monotonic() - self.saved_at > _SECONDS_BETWEEN_SAVES)
        else:
            due = bool(settings.save_steps) and (step % settings.save_steps == 0 or ending)
        keeps_best = settings.load_best_model_at_end or (settings.save_steps != 0 and not ending)
        if due or stopping or (keeps_best and self.progress.best_step == step):
            self._save(best_before)
        if stopping:
            raise Interrupted(f"Stopped after step {step:,} and saved. The same command resumes.")

    def _evaluate(self) -> None:
        progress = self.progress
        loss = self._report(self.trainee.evaluate())["eval_loss"]
        if math.isfinite(loss) and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_step, progress.best_loss, progress.evaluations_since_best = progress.step, loss, 0
        else:
            progress.evaluations_since_best += 1

    def _out_of_patience(self) -> bool:
        patience = self.settings.early_stopping_patience
        return patience is not None and self.progress.evaluations_since_best >= patience

    def _save(self, best_before: int | None) -> None:
        settings, best = self.settings, self.progress.best_step
        checkpoints.save_checkpoint(self.folder, self.engine, self.progress)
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
            checkpoints.load_checkpoint(self.folder, self.engine, best)
            console.say(f"The result is the model after step {best:,}, which had the lowest eval_loss.")
        elif best and best != self.progress.step and self.folder.checkpoint(best).is_dir():
            console.notice(f"The result is the last model. The lowest eval_loss was {self.folder.checkpoint(best)}'s.")
        if "test" in self.trainee.held_out:
            self._report(self.trainee.evaluate("test"))
        self._sample()

    def _sample(self) -> None:
        """Continue the user's prompts, or else a few from the data, for the report."""
        job, scorer = self.trainee.job, self.engine.scorer
        asked = encode_prompts(job.tokenizer, self.settings.sample_prompts, chat=job.data.objective != "pretrain")
        if scorer.sharded and asked:
            console.notice("sample_prompts is ignored: no rank holds the whole model. Use truetune chat.")
        if scorer.sharded or not self.world.is_main:
            return
        prompts, length = asked, self.settings.sample_max_new_tokens
        if not asked:  # generating is slow, so a short run gets a short sample
            seconds = sum(line.get("seconds", 0) for line in self.folder.metrics())
            tokens = max(_FEWEST_SAMPLE_TOKENS, int(seconds / _SECONDS_A_SAMPLE_TOKEN))
            prompts, length = job.data.sample_prompts[: max(tokens // length, 1)], min(length, tokens)
        if prompts:
            with scorer.plain_model() as model:
                samples = write_samples(model, job.tokenizer, prompts, length, job.data.stop_token_ids)
            for sample in samples:
                self.folder.append(SAMPLES, {"step": self.progress.step} | sample)
                if asked:
                    console.say(f"sample at step {self.progress.step:,}: {sample['prompt']}{sample['answer']}")

    def _report(self, figures: dict[str, float]) -> dict[str, float]:
        self._log({"step": self.progress.step} | figures)
        console.say(f"step {self.progress.step:,}  " + "  ".join(f"{k} {v:.6g}" for k, v in figures.items()))
        return figures

    def _log(self, line: dict[str, Any]) -> None:
        if self.world.is_main:
            self.folder.append(METRICS, line)
            self.track(line)


def _describe(recent: deque[dict[str, Any]], total_steps: int) -> str:
    line, seconds = recent[-1], sum(entry["seconds"] for entry in recent)
    speed = sum(entry["tokens"] for entry in recent) / seconds
    left = console.duration(seconds / len(recent) * (total_steps - line["step"]))
    accuracy = f"  accuracy {line['accuracy']:.2f}" if "accuracy" in line else ""
    return f"loss {line['loss']:.4f}{accuracy}  {speed:,.0f} tokens/s  {left} left"


def _not_finite(work: StepBatch, step: int, figures: dict[str, float]) -> str:
    rows = [work.split.examples.origin(index) for index in sorted(work.indices)[:_ROWS_NAMED]]
    more = f" and {len(work.indices) - len(rows)} more" if len(work.indices) > len(rows) else ""
    return (
        f"Step {step} is not finite: loss {figures['loss']:.4g}, gradient norm {figures['grad_norm']:.4g}. "
        f"No update was made, and the last checkpoint stands. The step's rows: {'; '.join(rows)}{more}. "
        "A lower learning_rate, or a wider precision, usually helps."
    )
