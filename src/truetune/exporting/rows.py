"""The rows that an export is calibrated on and measured on. Both are the run's own."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.config import RunConfig
from truetune.config.values import convert
from truetune.core.tree import TokenPath, Tree
from truetune.data.preparation import prepare
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import RunData
from truetune.errors import InputError
from truetune.exporting.writer import ExportOptions
from truetune.model.spec import ModelSpec
from truetune.notices import notice
from truetune.runs import probe
from truetune.runs.folder import run_behind
from truetune.runs.probe import Probe
from truetune.runs.rollout_log import RolloutLog

DEFAULT_TOKENS = 16_384
QUESTION = "Why does the tide come in twice a day?"
_EXCHANGES = (
    (
        QUESTION,
        "The Moon pulls the sea into two bulges, one on each side of the Earth. As the Earth turns, every coast "
        "passes through both, so high water returns after about 12 hours and 25 minutes.",
    ),
    (
        "Write a Python function that counts the words in a text.",
        'def count_words(text):\n    """Words are separated by white space."""\n    return len(text.split())',
    ),
)


@dataclass(frozen=True)
class Calibration:
    """Token sequences, each from position 0 and with its prompt. `kind` says what they are, as in "training rows"."""

    sequences: list[NDArray[np.int64]]
    kind: str

    def __str__(self) -> str:
        return f"{sum(map(len, self.sequences)):,} tokens of {len(self.sequences):,} {self.kind}"


def calibration_rows(spec: ModelSpec, options: ExportOptions, tokens: int = DEFAULT_TOKENS) -> Calibration | None:
    """Return the rows to calibrate on: those of `calibration_data`, or else the run's training rows or rollouts.

    Args:
        spec: The model that is exported.
        options: Its `calibration_tokens` outranks `tokens`.
        tokens: About how many to take.

    Returns:
        None if `calibration_tokens` is 0, or, with a notice, if there are no rows.
    """
    if options.calibration_tokens is not None:
        tokens = options.calibration_tokens
    if not tokens:
        return None
    for rows in _calibration_sources(spec, options, tokens):
        if rows and rows.trees:
            paths = [path for path, _ in rows.limited(tokens).signed_paths()]
            return Calibration([path.tokens for path in paths], rows.kind)
    notice(
        "not_calibrated",
        f"There are no rows of {spec.name} to calibrate on, so each weight is rounded by itself, which loses more.",
        remedy="Name rows like those that it will be given, with `calibration_data`.",
    )
    return None


def find_probe(spec: ModelSpec) -> Probe:
    """Return the run's held-out or training rows, or else its last rollouts, or else two fixed exchanges."""
    own = probe.read_probe(Path(spec.name), spec.vocabulary) or _read_again(spec).get(probe.FILE)
    if own and own.trees:
        return own
    rollouts = Probe.of(_rollouts(spec, RolloutLog(spec.name).latest()), "of its last rollouts")
    if rollouts.trees:
        return rollouts
    return Probe.of(_fixed_exchanges(spec), "fixed exchanges", whole_paths=not spec.head.predicts_tokens)


def _calibration_sources(spec: ModelSpec, options: ExportOptions, tokens: int) -> Iterator[Probe | None]:
    if options.calibration_data:
        sources = convert("data", options.calibration_data)
        given = _read(spec, RunConfig.of(data=sources, num_train_epochs=0)).train
        kind = f"rows of {Path(options.calibration_data).name}"
        yield probe.for_calibration(probe.spread_over(given, len(given)), kind, tokens)
    yield probe.read_probe(Path(spec.name), spec.vocabulary, probe.CALIBRATION_FILE)
    yield _read_again(spec).get(probe.CALIBRATION_FILE)
    recent = RolloutLog(spec.name).recent()
    earlier = [line for line in reversed(recent) if line["step"] != recent[-1]["step"]]  # the last step's are scored
    yield probe.for_calibration(_rollouts(spec, earlier or recent), "rollouts", tokens)


def _read_again(spec: ModelSpec) -> dict[str, Probe]:
    """Return the rows that a result would have kept, by file, if its run's data is at hand and has not changed."""
    run = run_behind(spec.name)
    if run is None or not run.exists():
        return {}
    with suppress(InputError, OSError):
        config = run.config()
        objective = config.objective_for()
        if objective.writes_answers:
            return {}
        data = _read(spec, config)
        if data.fingerprint == run.state().data_fingerprint.partition(" ")[0]:
            return probe.of_run(data, objective, has_own_loss=bool(run.state().loss))
    return {}


def _read(spec: ModelSpec, config: RunConfig) -> RunData:
    longest = min(probe.LONGEST_PATH, spec.position_limit or probe.LONGEST_PATH)
    return prepare(RowEncoder.of(config.with_defaults(max_length=longest), spec.prompting, spec.vocabulary))


def _rollouts(spec: ModelSpec, lines: list[dict[str, Any]]) -> Iterator[Tree]:
    for line in lines:
        with suppress(KeyError, TypeError, ValueError):
            tokens = line["prompt_ids"] + line["completion_ids"]
            trained = [0] * len(line["prompt_ids"]) + line.get("trained", [1] * len(line["completion_ids"]))
            if not spec.images and 0 <= min(tokens) <= max(tokens) < spec.vocabulary:
                yield Tree((TokenPath.of(tokens, trained),))


def _fixed_exchanges(spec: ModelSpec) -> Iterator[Tree]:
    encoder = RowEncoder(spec.prompting)
    for question, answer in _EXCHANGES:
        prompt = encoder.text_prompt(f"{question}\n").ids
        if spec.prompting.is_chat and spec.tokenizer.chat_template:
            with suppress(InputError):  # the template wants other roles
                prompt = encoder.chat_prompt([{"role": "user", "content": question}]).ids
        completion = spec.tokenizer.encode(answer, add_special_tokens=False)
        tokens = prompt + completion
        trained = [False] * len(prompt) + [True] * len(completion)
        limit = spec.position_limit or len(tokens)
        yield Tree((TokenPath.of(tokens[-limit:], trained[-limit:]),))
