"""Which label the model finds likeliest for each held-out row: accuracy, F1 and the confusion matrix."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetune.core.step import StepBatch
from truetune.core.tree import TokenPath
from truetune.data.row_encoder import ANY_LENGTH, RowEncoder
from truetune.data.schemas.columns import ShapeFinder
from truetune.data.sources.opening import row_error
from truetune.data.wording import quoted
from truetune.evaluation.choices import ScoringModel, branch_values
from truetune.evaluation.metrics import HeldOutSet, LossEvaluator, Measurement
from truetune.evaluation.scores import Evaluation, answer_start, prompt_group
from truetune.notices import notice
from truetune.objectives.interfaces import Totals

_STAND_IN_TEXT = "Any text at all."


class LabelScores(NamedTuple):
    """How one label fared. A share of nothing is 0, as in scikit-learn."""

    rows: int
    precision: float
    recall: float
    f1: float


class Confusion(Counter[tuple[str, str]]):
    """Counts rows by their true label and the one that was chosen."""

    def by_label(self) -> dict[str, LabelScores]:
        """Return the scores of each label that a row has, or was given."""
        rows: Counter[str] = Counter()
        chosen: Counter[str] = Counter()
        for (truth, choice), count in self.items():
            rows[truth] += count
            chosen[choice] += count
        scores = {}
        for label in sorted(rows | chosen):
            right = self[label, label]
            scores[label] = LabelScores(
                rows=rows[label],
                precision=right / max(chosen[label], 1),
                recall=right / max(rows[label], 1),
                f1=2 * right / (rows[label] + chosen[label]),
            )
        return scores

    def metrics(self) -> dict[str, float]:
        right = sum(count for (truth, choice), count in self.items() if truth == choice)
        return {"accuracy": right / self.total(), "macro_f1": fmean(each.f1 for each in self.by_label().values())}

    def matrix(self) -> dict[str, dict[str, int]]:
        """Return the counts that are not 0, by the true label and then by the chosen one."""
        matrix: dict[str, dict[str, int]] = defaultdict(dict)
        for (truth, choice), count in sorted(self.items()):
            matrix[truth][choice] = count
        return dict(matrix)


class LabelEvaluator:
    """Scores every label after each row's prompt, with the end of its turn, and takes the likeliest.

    The row's own label is among them, so the same pass gives the loss.

    Args:
        model: The Trainer.
        encoder: Its row encoder, whose `prompting` has the labels.
        loss: Has the objective and the held-out rows.
        lists_labels: Whether each label's precision and recall are among the metrics too.
    """

    def __init__(self, model: ScoringModel, encoder: RowEncoder, loss: LossEvaluator, lists_labels: bool) -> None:
        self._model = model
        self._encoder = encoder
        self._loss = loss
        self._name = loss.name
        self._lists_labels = lists_labels
        self._labels = encoder.prompting.labels

    def __call__(self) -> Evaluation:
        choices = Evaluation(leading="accuracy")
        confusions: dict[str, Confusion] = defaultdict(Confusion)

        def measure(held_out: HeldOutSet, step: StepBatch, totals: Totals) -> Measurement:
            origins = [step.origin(place) for place in range(len(step.trees))]
            branches = [self._branches(tree.paths[0]) for tree in step.trees]
            scored = branch_values(self._model, branches, origins)
            log_probs = [[float(values.sum()) for values in of_row] for of_row in scored]
            outcomes = list(self._choose(step, log_probs, choices))
            for name in dict.fromkeys([self._name, held_out.name]):
                confusions[name].update(outcomes)
            measured = self._plain_loss(step, branches, log_probs)
            return measured or self._loss.model.measure(step, self._loss.objective, totals)

        evaluation = self._loss.measured_by(measure)
        evaluation.update(choices)
        for name, confusion in confusions.items():
            evaluation.metrics |= {f"{name}_{metric}": value for metric, value in confusion.metrics().items()}
        by_label = confusions[self._name].by_label()
        evaluation.parts["labels"] = {label: scores._asdict() for label, scores in by_label.items()}
        evaluation.parts["confusion"] = confusions[self._name].matrix()
        if self._lists_labels:
            for label, scores in by_label.items():
                evaluation.metrics[f"{self._name}_precision/{label}"] = scores.precision
                evaluation.metrics[f"{self._name}_recall/{label}"] = scores.recall
        return evaluation

    def _choose(self, step: StepBatch, log_probs: list[list[float]], choices: Evaluation) -> Iterator[tuple[str, str]]:
        """Yield each row's true label and the chosen one, and note them in `choices`."""
        for place, tree in enumerate(step.trees):
            path = tree.paths[0]
            truth = str(tree.label)
            self._check_answer(path, truth)
            choice = self._labels[int(np.argmax(log_probs[place]))]
            row = choices.row(step.origin(place), prompt_group(path))
            row.add({"accuracy": float(choice == truth)})
            row.prompt = self._text_of(path)
            row.answer = choice
            row.reference = truth
            yield truth, choice

    def _plain_loss(
        self, step: StepBatch, branches: list[list[TokenPath]], log_probs: list[list[float]]
    ) -> Measurement | None:
        """Return None where the loss is another, or where a row trains on other tokens than its label's branch has."""
        objective = self._loss.objective
        if not objective.is_cross_entropy:
            return None
        losses = {}
        for place, tree in enumerate(step.trees):
            own = self._labels.index(str(tree.label))
            path = tree.paths[0]
            branch = branches[place][own]
            if not np.array_equal(path.tokens, branch.tokens) or not np.array_equal(path.trained, branch.trained):
                return None
            losses[place] = {"loss": -log_probs[place][own]}
        return Measurement(losses, sum(map(objective.count, step.trees)))

    def _branches(self, path: TokenPath) -> list[TokenPath]:
        start = answer_start(path)
        branches = []
        for answer in self._answers.values():
            tokens = np.concatenate([path.tokens[:start], answer])
            branch = TokenPath(tokens, np.arange(len(tokens)) >= start, images=path.images)
            branches.append(branch.cut(self._encoder.context or len(tokens)))
        return branches

    def _check_answer(self, path: TokenPath, label: str) -> None:
        own = path.tokens[answer_start(path) :]
        if not np.array_equal(own, self._answers[label][: len(own)]):
            notice(
                "label_tokens_differ",
                "After some texts the template writes a label as other tokens than the evaluation scores, so the "
                "accuracy may be too low. A row's own chat_template_kwargs can cause that.",
                settings=["chat_template"],
            )

    @cached_property
    def _answers(self) -> dict[str, NDArray[np.int64]]:
        """Each label's tokens, as training has them."""
        paths = {label: self._stand_in(label) for label in self._labels}
        return {label: path.tokens[answer_start(path) :] for label, path in paths.items()}

    def _stand_in(self, label: str) -> TokenPath:
        encoder = self._encoder
        objective = encoder.config.objective
        finder = ShapeFinder(objective=objective, system_prompt=encoder.prompting.system_prompt)
        options = replace(encoder.options(objective), max_length=ANY_LENGTH, min_length=0)
        row = {"text": _STAND_IN_TEXT, "label": label}
        encoded = encoder.encode_row(row, finder, options, Path(), lambda *_: None)
        if encoded.error:
            raise row_error(f"The label {quoted(label)}", encoded.error)
        return encoded.rendered.tree.paths[0]

    def _text_of(self, path: TokenPath) -> str:
        """Return a row's prompt, without what the template puts around every one."""
        before, after = self._around_a_text
        return self._decoded_prompt(path).removeprefix(before).removesuffix(after)

    @cached_property
    def _around_a_text(self) -> tuple[str, str]:
        before, _, after = self._decoded_prompt(self._stand_in(self._labels[0])).partition(_STAND_IN_TEXT)
        return before, after

    def _decoded_prompt(self, path: TokenPath) -> str:
        return str(self._encoder.tokenizer.decode(path.tokens[: answer_start(path)].tolist(), skip_special_tokens=True))
