"""`truetune generate`, as one worker sees it: a Trainer that only samples."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from datetime import date
from itertools import groupby
from typing import Any

from truetune import console
from truetune.config import Settings
from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import ModelSettings
from truetune.config.groups.sampling import SamplingSettings
from truetune.data.prompts import PromptRow
from truetune.data.rendering.chat_templates import install_template
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError
from truetune.inference.answers_file import AnswersFile, Line, line_of
from truetune.inference.sampling import Completion, Key, Prompt, Sampling, sampling_of
from truetune.model.precision import choose_precision
from truetune.model.saved_spec import QUANTIZATION_SETTINGS
from truetune.model.weights import fingerprints
from truetune.objectives import objective_class
from truetune.runs.setup import ModelSetup
from truetune.training.sampling import PolicySampler, why_no_sampling
from truetune.training.trainer import Trainer
from truetune.training.trainer_config import TrainerConfig, open_without_data

_GROUPS = ModelSettings, DataSettings, LayoutSettings, SamplingSettings
_OF_TRAINING = {
    *("eval_data", "eval_fraction", "split", "train_on", "max_length", "too_long", "output_prefix"),
    *("streaming", "stream_buffer", "min_length", "deduplicate"),
}
USED = {
    "seed",
    "precision",
    *QUANTIZATION_SETTINGS,
    *(field.name for group in _GROUPS for field in fields(group)),
} - _OF_TRAINING
_BATCHES_A_ROUND = 16  # ranks wait for each other after each round


def generate(settings: Settings) -> list[Line]:
    file = AnswersFile(settings.output_file) if settings.output_file else None
    with console.recorded_notices(), ExitStack() as stack:
        opened = _open(settings, file)
        setup, world = opened.setup, opened.world
        encoder = RowEncoder.of(setup.config, setup.tokenizer, setup.vocabulary, setup.spec.position_limit)
        rows, sampling, count = (
            encoder.read_prompts(settings.data),
            sampling_of(settings, True),
            settings.num_generations or 1,
        )
        if count > 1 and not sampling.temperature:
            console.notice(f"The {count} completions of a prompt are all the same, since temperature is 0.")
        wanted, lines, fault = [(row, index) for row in rows for index in range(count)], [], None
        try:
            if file and world.is_main:
                stack.enter_context(file.claimed())
                lines = file.start(_record(setup, rows, sampling), [row.number for row, _ in wanted])
        except InputError as error:
            fault = str(error)
        if fault := world.agree(fault):
            raise InputError(fault)
        if lines := world.gather(lines)[0]:
            console.say(f"{settings.output_file} holds {len(lines):,} of the {len(wanted):,} completions already.")
        if len(lines) < len(wanted):
            sampler = Trainer(opened).sampler
            writer = _Writer(sampler, wanted, lines, file.append if file and world.is_main else lambda _: None)
            writer.run(sampling, settings.seed, _BATCHES_A_ROUND * sampler.max_rows * world.size)
        if cut := sum(not line.get("finished") for line in lines):
            console.notice(
                f"{cut:,} of {len(lines):,} completions were cut by max_completion_length "
                f"({sampling.max_completion_length:,}) or the model's context. Their `finished` is false."
            )
    return lines


def _open(settings: Settings, file: AnswersFile | None) -> TrainerConfig:
    kept: dict[str, Any] = {name: getattr(settings, name) for name in USED - {"data"}}
    kept["template_date"] = settings.template_date or (file and file.record().get("template_date")) or str(date.today())
    opened = open_without_data(Settings(**kept, num_train_epochs=0).to_config())
    setup, world = opened.setup, opened.world
    if reason := why_no_sampling(setup.settings, world):
        raise InputError(reason)
    if not settings.precision and world.device.type != "cpu":  # evaluation would take fp32, which is far slower here
        setup = replace(setup, config=setup.config.updated(precision=choose_precision(None, world.device)))
    is_chat = setup.spec.is_chat and not objective_class(settings.objective).continues_text
    if not settings.chat_template and not is_chat:
        console.notice("This is not a chat model, so it continues each prompt as text. See --chat_template.")
        install_template(setup.tokenizer, "raw")
    return replace(opened, setup=setup)


def _record(setup: ModelSetup, rows: list[PromptRow], sampling: Sampling) -> dict[str, Any]:
    settings, spec, prompts = setup.settings, setup.spec, hashlib.sha256()
    for row in rows:
        prompts.update(json.dumps([row.number, row.ids, *row.tokens.image_digests]).encode())
    parts = [fingerprints.of_base(spec), *([fingerprints.of_adapter(spec)] if spec.adapter else [])]
    model = hashlib.sha256(json.dumps([parts, settings.model_config], sort_keys=True).encode())
    made_from: dict[str, Any] = {"model": model.hexdigest(), "data": prompts.hexdigest()}
    made_from |= {name: bool(getattr(settings, name)) for name in ("load_in_4bit", "load_in_8bit")}
    names = "seed", "template_date"
    given = {name: getattr(settings, name) for name in names} | {"num_generations": settings.num_generations or 1}
    return made_from | given | {name: value for name, value in asdict(sampling).items() if name in USED}


class _Writer:
    """Completions end in any order. Each is written once all before it are."""

    def __init__(
        self,
        sampler: PolicySampler,
        wanted: list[tuple[PromptRow, int]],
        lines: list[Line],
        write: Callable[[list[Line]], None],
    ) -> None:
        self._sampler, self._wanted, self._lines, self._write = sampler, wanted, lines, write
        self._ended: dict[tuple[int, int], Completion] = {}

    def run(self, sampling: Sampling, seed: int, round_size: int) -> None:
        with console.progress("generating", len(self._wanted), len(self._lines)) as self._advance:
            while part := self._wanted[len(self._lines) : len(self._lines) + round_size]:
                groups = [list(group) for _, group in groupby(part, lambda pair: pair[0].number)]
                prompts = [
                    Prompt(row.ids, len(group), Key(seed, 1, row.number), first, images=row.images)
                    for group in groups
                    for row, first in group[:1]
                ]
                self._ended.clear()
                results = self._sampler.sample(
                    prompts, sampling, lambda done: self._take(done.prompt, done.index, done.completion)
                )
                for prompt, completions in zip(prompts, results, strict=True):
                    for index, completion in enumerate(completions, prompt.first_index):
                        self._take(prompt, index, completion)

    def _take(self, prompt: Prompt, index: int, completion: Completion) -> None:
        if (prompt.key.row, index) in self._ended:
            return
        self._ended[prompt.key.row, index], start = completion, len(self._lines)
        self._advance()
        for row, at in map(self._wanted.__getitem__, range(start, len(self._wanted))):
            if (row.number, at) not in self._ended:
                break
            self._lines.append(line_of(row, self._sampler.fields(row.ids, self._ended[row.number, at])))
        if len(self._lines) > start:
            self._write(self._lines[start:])
