"""Assessing the model that a run holds, as a baseline or as a candidate, within a time limit."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from truetune.core.prompting import PromptTokens
from truetune.core.tree import CHOSEN, TokenPath, Tree
from truetune.data.images.placing import with_captions
from truetune.data.prompt_sets import PromptTree
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.evaluation.assessment import Assessment, FoundCopies
from truetune.evaluation.comparison import extremes
from truetune.evaluation.general import WrittenAnswer
from truetune.evaluation.rewards import add_win_rates
from truetune.evaluation.scores import Evaluation, answer_start
from truetune.inference.sampling import Prompt
from truetune.inference.text import completion_text
from truetune.kernels.compiled import seconds_compiling
from truetune.training.forgetting import GeneralPasses
from truetune.training.run import Run
from truetune.training.sources import held_out_steps

_SHORT_ANSWER = 32  # tokens
_LONG_ANSWER = 96
_SECONDS_FOR_ROWS = 5
_PASSES_FOR_ANSWERS = 4  # the least time that they need, in passes over the general prompts
_SECONDS_FOR_A_BASELINE = 30
_FEWEST_ROWS_ANSWERED = 8
_MOST_ROWS_ANSWERED = 256
_MOST_TOKENS_AT_ONCE = 1 << 14  # in the sampler's cache, so that it needs less memory than a step
_TEXT_PROMPT_TOKENS = 16
_COMPARED_TOKENS = 4096  # of a row, to find its copies
_VOCABULARY_PROBES = 256
_NEAR_COPIES_SHARE = 0.4  # of the time


def _clock() -> float:
    """Return this thread's CPU time, less that of compiling: one new shape can take longer than a whole verdict."""
    return time.thread_time() - seconds_compiling()


class TimeLimit:
    """Counts this thread's CPU time. That is the time that passes, unless other programs crowd the machine."""

    def __init__(self, seconds: float) -> None:
        """It begins with `start`, or else when it is first asked."""
        self.seconds = seconds
        self._began: float | None = None

    def start(self) -> float:
        if self._began is None:
            self._began = _clock()
        return self._began

    def is_over(self) -> bool:
        return _clock() >= self.start() + self.seconds


def timed_evaluation(run: Run) -> tuple[Evaluation, float]:
    """Evaluate the model, and return the seconds that a row took too."""
    began = _clock()
    evaluation = run.evaluation()
    return evaluation, (_clock() - began) / max(len(evaluation.rows) + len(evaluation.benchmark_rows), 1)


class Assessor:
    """Adds to an evaluation what else a comparison needs. Every rank makes each call."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._setup = run.setup
        self._trainer = run.trainer
        self._general = GeneralPasses(run.trainer)

    def as_baseline(
        self, name: str, evaluation: Evaluation, limit: TimeLimit, seconds_a_row: float, long_answers: bool = True
    ) -> Assessment:
        """Keep what a candidate will be held against, once this model is gone.

        Nobody knows yet which rows will change most, so it answers as many as the time allows.
        """
        assessment = self._assessment(name, evaluation)
        began = _clock()
        assessment.general.distributions = self._general.distributions()
        if self._run.world.any(_PASSES_FOR_ANSWERS * (_clock() - began) > limit.seconds):
            return assessment  # the candidate would have no time for its own answers
        affordable = min(min(limit.seconds, _SECONDS_FOR_ROWS) / max(seconds_a_row, 1e-9), _MOST_ROWS_ANSWERED)
        count = self._run.world.all_reduce_max(int(max(affordable, _FEWEST_ROWS_ANSWERED)))
        assessment.general.answer_length = _LONG_ANSWER if long_answers else _SHORT_ANSWER
        # Nothing can be held against half an answer, so these are cut only where they take very long.
        patience = TimeLimit(max(limit.seconds, _SECONDS_FOR_A_BASELINE))
        self._add_answers(assessment, self._general.prompts, dict(islice(self._held_out(), count)), patience)
        return assessment

    def as_candidate(
        self, name: str, evaluation: Evaluation, baseline: Assessment, limit: TimeLimit, trained: Iterable[int] | None
    ) -> Assessment:
        """Measure the model against a baseline. `trained` has the indices of its training examples, if it has any."""
        if self._setup.task:
            add_win_rates(self._setup.task, baseline.evaluation, evaluation, self._run.world)
        limit.start()
        assessment = self._assessment(name, evaluation)
        began = _clock()
        assessment.general.kl = self._general.kl_from(baseline.general.distributions)
        limit.seconds -= _clock() - began  # reading the prompts takes as long, and cannot be cut
        assessment.general.answer_length = baseline.general.answer_length or _SHORT_ANSWER
        if trained is not None and evaluation.rows:
            assessment.near_copies = self._near_copies(trained, TimeLimit(limit.seconds * _NEAR_COPIES_SHARE))
        changed = extremes(baseline, assessment)
        shown = {*changed.improved, *changed.worsened}
        trees = {origin: tree for origin, tree in self._held_out() if origin in shown}
        general = {key: prompt for key, prompt in self._general.prompts.items() if key in baseline.general.answers}
        self._add_answers(assessment, general, trees, limit)
        return assessment

    def _held_out(self) -> Iterator[tuple[str, Tree]]:
        """Yield the examples that an evaluation scores, each after its origin."""
        for steps in held_out_steps(self._setup):
            if not steps.name.startswith("eval"):
                continue
            for index in range(steps.plan.size):
                tree = steps.examples[index]
                if tree.paths:
                    yield steps.examples.origin(index), tree

    def _assessment(self, name: str, evaluation: Evaluation) -> Assessment:
        setup = self._setup
        definitions = {"loss": setup.loss.identity if setup.loss else repr(setup.objective)}
        if setup.objective.frozen:
            definitions["loss"] += setup.objective.frozen.model or setup.config.model.name
        if setup.task:
            labels = [function.label for function in setup.task.rewards.functions]
            definitions["reward"] = repr([labels, setup.task.digests])
        return Assessment(
            name,
            evaluation,
            definitions=definitions,
            tokenizer=self._vocabulary_digest(),
            data_fingerprint=setup.data.fingerprint,
        )

    def _vocabulary_digest(self) -> str:
        """Digest some of the tokens. Those that a run has added do not change how the others cut text."""
        tokenizer = self._trainer.tokenizer
        probed = range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // _VOCABULARY_PROBES, 1))
        return hashlib.sha256(repr(tokenizer.convert_ids_to_tokens(list(probed))).encode()).hexdigest()[:16]

    def _near_copies(self, trained: Iterable[int], limit: TimeLimit) -> FoundCopies:
        from truetune.evaluation.near_copies import find_near_copies  # its library is slow to import

        limit.start()
        world = self._run.world
        examples = self._setup.data.train
        held_out = {origin: self._whole_text(tree) for origin, tree in self._held_out()}
        share = (self._whole_text(examples[index]) for index in islice(trained, world.rank, None, world.size))
        by_rank = world.gather(find_near_copies(held_out, share, limit.is_over))
        origins = {origin for found in by_rank for origin in found.origins}
        return FoundCopies(
            [origin for origin in held_out if origin in origins],
            training_rows=sum(found.training_rows for found in by_rank),
            complete=all(found.complete for found in by_rank) and self._setup.data.stream is None,
        )

    def _whole_text(self, tree: Tree) -> str:
        """Return an example's text. An image stands as its digest, so that one question on two images is no copy."""
        if isinstance(tree, PromptTree) and is_blank(tree.row.question):
            return ""
        tokens = [token for path in tree.paths if path.branch == CHOSEN for token in path.tokens.tolist()]
        text = str(self._trainer.tokenizer.decode(tokens[:_COMPARED_TOKENS], skip_special_tokens=True))
        return text + "".join(hashlib.shake_128(str(image.digest).encode()).hexdigest(64) for image in tree.images)

    def _add_answers(
        self, assessment: Assessment, general: Mapping[str, PromptTokens], trees: Mapping[str, Tree], limit: TimeLimit
    ) -> None:
        """Answer these general prompts, and those of these rows that the evaluation has not answered."""
        length = assessment.general.answer_length
        rows = assessment.evaluation.rows
        unanswered = {}
        room = _MOST_TOKENS_AT_ONCE
        for origin, tree in trees.items():
            if origin not in rows or rows[origin].answer is not None:
                continue
            path = tree.paths[0]
            start = _prompt_length(path)
            asked = with_captions(path.cut(start), self._trainer.tokenizer).tokens.tolist()
            rows[origin].prompt = self._shown(self._general.without_template(asked))
            rows[origin].reference = self._shown(path.tokens[start:].tolist()) or None
            if 0 < start < (self._setup.spec.position_limit or room) and start + length <= room:
                unanswered[origin] = PromptTokens.of(path.cut(start))
                room -= start + length
        answers = self._write({**general, **unanswered}, length, limit)
        for key, answer in answers.items():
            if key in unanswered:
                rows[key].answer = answer.text if answer.finished else f"{answer.text}…"
            else:
                assessment.general.answers[key] = answer

    def _shown(self, tokens: list[int]) -> str:
        return str(self._trainer.tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _write(self, prompts: Mapping[str, PromptTokens], length: int, limit: TimeLimit) -> dict[str, WrittenAnswer]:
        """Return greedy answers to the prompts that there was time for."""
        sampler = self._trainer.sampler
        if not prompts or sampler.why_not():
            return {}
        asked = [Prompt(prompt.ids, images=prompt.images) for prompt in prompts.values()]
        completions = sampler.answers_to_show(asked, length, "No answers were written for the verdict", limit.is_over)
        if not completions:
            return {}
        answers = {}
        for key, prompt, completion in zip(prompts, asked, completions, strict=True):
            tokens = len(completion.ids)
            if tokens:
                text = completion_text(self._trainer.tokenizer, prompt.ids, completion.text_ids)
                is_short = tokens < length and not completion.finished
                answers[key] = WrittenAnswer(text, tokens, completion.finished, out_of_time=is_short)
        return answers


def _prompt_length(path: TokenPath) -> int:
    """Return where the model is to take over: at the last answer, or a little way into plain text."""
    start = answer_start(path)
    if start == len(path) and len(path.targets):
        return min(_TEXT_PROMPT_TOKENS, len(path) // 2)
    return start
