"""How far an exported model is from the model as it was trained, and how much of the run's gain it keeps."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.core.tree import TokenPath
from truetune.model.weights.lazy import release
from truetune.runs.probe import Probe

_TOKENS_A_PASS = 4096  # each pass reads all the weights
_POSITIONS_A_PASS = 1024  # whose logits are in memory at once
_WHOLE_DISTRIBUTIONS = 512
_NOTABLE_KL = 0.01
_KL_OF_TIES = 0.001
_USUAL_AGREEMENT = 0.98
_SMALLEST_CHANGE = 1e-5  # in nats a token; below it, fp32's own rounding is what would be measured


@dataclass(frozen=True)
class Drift:
    """How far an export's predictions are from the trained model's.

    Attributes:
        kl: The mean KL divergence, in nats a token.
        agreement: The share of positions with the same most likely token.
        tokens: The number of positions that were compared.
    """

    kl: float
    agreement: float
    tokens: int

    @property
    def is_notable(self) -> bool:
        """Whether answers will differ. A top token that changes with next to no divergence was a tie."""
        if self.agreement < _USUAL_AGREEMENT:
            return not self.kl < _KL_OF_TIES
        return not self.kl < _NOTABLE_KL

    def __str__(self) -> str:
        return f"KL {self.kl:.2g} nats a token; the same top token at {self.agreement:.1%} of {self.tokens} positions"


@dataclass(frozen=True)
class Predictions:
    """What a model makes of a probe.

    Attributes:
        values: The log-prob of each trained token. For a reward model, the score of each chat.
        signs: For each value, 1 if more is better, and -1 if it belongs to an answer to avoid.
        distributions: Log-probs of the whole vocabulary, at the first of those positions. A reward model's score s
            stands for a choice between two, with the odds e^s.
        written: For each answer, whether greedy decoding writes it. A reward model writes none.
    """

    values: Tensor
    signs: Tensor
    distributions: Tensor
    written: list[bool]

    @property
    def score(self) -> float:
        """For plain answers this is minus the loss, and for pairs the margin."""
        return float((self.signs * self.values).mean())


@dataclass(frozen=True)
class Yardstick:
    """What every form of an export is compared with.

    Attributes:
        trained: The predictions of the model as it was trained.
        start: Those of the model that its run started from, if that is known and at hand.
        start_dtype: The number type of that model's files.
        has_labels: Whether the probe's answers are labels.
    """

    probe: Probe
    trained: Predictions
    start: Predictions | None = None
    start_dtype: torch.dtype | None = None
    has_labels: bool = False

    @property
    def gain(self) -> float | None:
        """By how much the run improved the probe's score, if it did and that can be known."""
        if self.start is None or not self.probe.shows_gain:
            return None
        gain = self.trained.score - self.start.score
        return gain if gain > _SMALLEST_CHANGE else None

    def predict(self, model: PreTrainedModel) -> Predictions:
        return predict(model, self.probe)

    def drift(self, exported: Predictions) -> Drift:
        trained = self.trained.distributions
        rows = zip(trained, exported.distributions, strict=True)  # one at a time, since a vocabulary can be very large
        divergence = torch.stack([torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum() for p, q in rows])
        agreement = (trained.argmax(-1) == exported.distributions.argmax(-1)).float().mean()
        return Drift(float(divergence.mean().clamp(min=0)), float(agreement), len(trained))

    def gain_kept(self, exported: Predictions) -> float | None:
        """Return the export's share of the gain, or where there is no gain, of the run's change in log-probs."""
        if self.start is None:
            return None
        if self.gain is not None:
            return (exported.score - self.start.score) / self.gain
        change = self.trained.values - self.start.values
        if not change.square().mean().sqrt() > _SMALLEST_CHANGE:
            return None
        return float(change @ (exported.values - self.start.values) / (change @ change))

    def merit(self, exported: Predictions) -> float:
        """Rank the forms that an export can take: the greatest is the best."""
        if self.gain is not None:
            return exported.score
        kept = self.gain_kept(exported)
        return -self.drift(exported).kl if kept is None else -abs(1 - kept)

    def figures(self, exported: Predictions) -> dict[str, str]:
        """Word the share of the gain that is kept, and the scores that it comes from, by their labels."""
        found = {}
        kept = self.gain_kept(exported)
        if kept is not None:
            found["keeps"] = self.describe(kept)
        if self.probe.shows_gain:
            is_loss = bool((exported.signs > 0).all())
            models = {"before the run": self.start, "as trained": self.trained, "as exported": exported}
            scores = {when: -each.score if is_loss else each.score for when, each in models.items() if each is not None}
            found["loss" if is_loss else "margin"] = ", ".join(f"{score:.4f} {when}" for when, score in scores.items())
            if self.has_labels:  # most of such a run's gain is in the answer's form, which rounding seldom harms
                right = f"{sum(self.trained.written)} as trained, {sum(exported.written)} as exported"
                found["right labels"] = f"{right}, of {len(exported.written)}"
        return found

    def describe(self, kept: float) -> str:
        """Word a value of `gain_kept`."""
        what = "change in log-probs" if self.gain is None else "gain"
        count = len(self.probe.trees)
        rows = self.probe.kind.replace("rows", "row") if count == 1 else self.probe.kind
        return f"{kept:.0%} of the run's {what}, on {count} {rows}"


@torch.no_grad()
def predict(model: PreTrainedModel, probe: Probe) -> Predictions:
    """Run a model on a probe, in fp32 on the CPU."""
    head = model.get_output_embeddings()
    values = []
    signs = []
    distributions = []
    written = []
    room = _WHOLE_DISTRIBUTIONS
    for group in _groups(probe):
        paths = [path for path, _ in group]
        if head is None:
            scores = _scores(model, paths)
            log_probs = torch.stack([scores, torch.zeros_like(scores)], dim=-1).log_softmax(-1)
            values.append(scores)
            signs += [sign for _, sign in group]
        else:
            log_probs = _log_probs(model, head, paths)
            targets = torch.cat([torch.from_numpy(path.tokens[path.targets]) for path in paths])
            values.append(log_probs.gather(1, targets[:, None])[:, 0])
            signs += [sign for path, sign in group for _ in path.targets]
            is_likeliest = log_probs.argmax(-1) == targets
            written += [bool(answer.all()) for answer in is_likeliest.split([len(path.targets) for path in paths])]
        distributions.append(log_probs[:room].clone())
        room -= len(distributions[-1])
        release()
    return Predictions(torch.cat(values).double(), torch.tensor(signs), torch.cat(distributions), written)


def _groups(probe: Probe) -> Iterator[list[tuple[TokenPath, int]]]:
    """Divide the paths, with their signs, into passes."""
    group: list[tuple[TokenPath, int]] = []
    for signed in probe.signed_paths():
        paths = [path for path, _ in [*group, signed]]
        too_many_tokens = len(paths) * max(map(len, paths)) > _TOKENS_A_PASS
        too_many_positions = sum(len(path.targets) for path in paths) > _POSITIONS_A_PASS
        if group and (too_many_tokens or too_many_positions):
            yield group
            group = []
        group.append(signed)
    yield group


def _padded(paths: list[TokenPath]) -> Tensor:
    """Pad on the right, with each path's last token. No token sees later ones, so no mask is needed."""
    longest = max(map(len, paths))
    rows = [path.tokens.tolist() for path in paths]
    return torch.tensor([ids + ids[-1:] * (longest - len(ids)) for ids in rows])


def _scores(model: PreTrainedModel, paths: list[TokenPath]) -> Tensor:
    hidden = model.base_model(input_ids=_padded(paths), use_cache=False).last_hidden_state
    last = torch.stack([row[len(path) - 1] for row, path in zip(hidden, paths, strict=True)])
    return model.get_submodule("score")(last)[:, 0].float()


def _log_probs(model: PreTrainedModel, head: nn.Module, paths: list[TokenPath]) -> Tensor:
    """Return a row for each trained token. The head is given those positions alone, since a prompt may be long."""
    rows = torch.tensor([row for row, path in enumerate(paths) for _ in path.targets])
    columns = torch.cat([torch.from_numpy(path.targets) - 1 for path in paths])
    narrowed = []

    def narrow(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return inputs[0][rows, columns][None], *inputs[1:]

    with head.register_forward_pre_hook(narrow):
        logits = model(input_ids=_padded(paths), use_cache=False).logits
    wanted = logits[0] if narrowed else logits[rows, columns]  # a model may use its head's weight without calling it
    return wanted.float().log_softmax(-1)
