"""`truetune generate`, as one worker sees it: a Trainer that only samples."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from datetime import date
from itertools import groupby
from typing import Any, NamedTuple

from truetune import console
from truetune.config import RunConfig
from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import ModelSettings
from truetune.config.groups.sampling import SamplingSettings
from truetune.data.prompt_rows import read_prompts
from truetune.data.prompts import PromptRow
from truetune.data.rendering.chat_templates import install_template
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError
from truetune.inference.answers_file import AnswersFile, Line, line_of
from truetune.inference.sampling import Completion, Key, Prompt, Sampling, sampling_of
from truetune.model.precision import choose_precision
from truetune.model.saved_spec import QUANTIZATION_SETTINGS
from truetune.model.weights import fingerprints
from truetune.notices import notice, recorded_notices
from truetune.objectives import objective_class
from truetune.runs.given import fetched
from truetune.runs.setup import ModelSetup
from truetune.training.sampling import PolicySampler, check_can_sample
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


class _Wanted(NamedTuple):
    """One line of the output."""

    row: PromptRow
    draw_index: int


def generate(config: RunConfig) -> list[Line]:
    """Answer the prompts of `data`, and return a line for each completion."""
    config = fetched(config)
    file = None
    if config.sampling.output_file:
        file = AnswersFile(config.sampling.output_file)
    with recorded_notices(), ExitStack() as stack:
        opened = _open(config, file)
        setup = opened.setup
        encoder = RowEncoder.of(setup.config, setup.spec.prompting, setup.vocabulary, setup.spec.position_limit)
        rows = read_prompts(encoder, config.data.data)
        sampling = sampling_of(config.sampling, greedy=True)
        count = config.sampling.num_generations or 1
        if count > 1 and not sampling.temperature:
            text = f"The {count} completions of a prompt are all the same, since temperature is 0."
            notice("completions_the_same", text, settings=["temperature"])
        wanted = [_Wanted(row, index) for row in rows for index in range(count)]
        lines = []
        if file:
            lines = _earlier_lines(file, opened, wanted, sampling, stack)
        if len(lines) < len(wanted):
            sampler = Trainer(opened).sampler
            writer = _Writer(sampler, wanted, lines, file if opened.world.is_main else None)
            writer.run(sampling, config.training.seed, _BATCHES_A_ROUND * sampler.max_rows * opened.world.size)
        cut = sum(not line.get("finished") for line in lines)
        if cut:
            notice(
                "completions_cut",
                f"{cut:,} of {len(lines):,} completions were cut by max_completion_length "
                f"({sampling.max_completion_length:,}) or the model's context. Their `finished` is false.",
                settings=["max_completion_length"],
            )
    return lines


def _open(config: RunConfig, file: AnswersFile | None) -> TrainerConfig:
    kept = RunConfig.of(**{name: config.value(name) for name in USED - {"data"}}, num_train_epochs=0)
    earlier_date = file.record().get("template_date") if file else None
    kept = kept.with_defaults(template_date=earlier_date or str(date.today()))
    check_can_sample(kept)
    opened = open_without_data(kept)
    setup = opened.setup
    device = opened.world.device
    if not config.training.precision and device.type != "cpu":  # evaluation would take fp32, which is far slower here
        setup = replace(setup, config=setup.config.updated(precision=choose_precision(None, device)))
    is_chat = setup.spec.is_chat and not objective_class(config.objective.objective).continues_text
    if not config.data.chat_template and not is_chat:
        text = "This is not a chat model, so it continues each prompt as text."
        notice("not_a_chat_model", text, remedy="See `chat_template`.")
        install_template(setup.tokenizer, "raw")
    return replace(opened, setup=setup)


def _earlier_lines(
    file: AnswersFile, opened: TrainerConfig, wanted: list[_Wanted], sampling: Sampling, stack: ExitStack
) -> list[Line]:
    """Claim the file until `stack` closes, and return on every rank the lines that it holds already."""
    lines = []
    problem = None
    if opened.world.is_main:
        rows = [each.row for each in wanted if not each.draw_index]
        try:
            stack.enter_context(file.claimed())
            lines = file.start(_record(opened.setup, rows, sampling), [each.row.number for each in wanted])
        except InputError as error:
            problem = str(error)
    problem = opened.world.agree(problem)
    if problem:
        raise InputError(problem)
    lines = opened.world.broadcast(lines)
    if lines:
        console.say(f"{file.path} holds {len(lines):,} of the {len(wanted):,} completions already.")
    return lines


def _record(setup: ModelSetup, rows: list[PromptRow], sampling: Sampling) -> dict[str, Any]:
    """Return what the lines are made from. A file is continued only where all of it is the same."""
    config = setup.config
    prompts = hashlib.sha256()
    for row in rows:
        prompts.update(json.dumps([row.number, row.ids, *row.tokens.image_digests]).encode())
    parts = [fingerprints.of_base(setup.spec)]
    if setup.spec.adapter:
        parts.append(fingerprints.of_adapter(setup.spec))
    model = hashlib.sha256(json.dumps([parts, config.value("model_config")], sort_keys=True).encode())
    return {
        "model": model.hexdigest(),
        "data": prompts.hexdigest(),
        **{name: bool(config.value(name)) for name in ("load_in_4bit", "load_in_8bit")},
        **({"qat": setup.spec.qat} if setup.spec.qat else {}),
        **{name: config.value(name) for name in ("seed", "template_date")},
        "num_generations": config.sampling.num_generations or 1,
        **{name: value for name, value in asdict(sampling).items() if name in USED},
    }


class _Writer:
    """Completions end in any order. Each joins `lines` and the file once all before it have."""

    def __init__(
        self, sampler: PolicySampler, wanted: list[_Wanted], lines: list[Line], file: AnswersFile | None
    ) -> None:
        self._sampler = sampler
        self._wanted = wanted
        self._lines = lines
        self._file = file
        self._ended: dict[tuple[int, int], Completion] = {}  # by row and index

    def run(self, sampling: Sampling, seed: int, round_size: int) -> None:
        with console.progress("generating", len(self._wanted), len(self._lines)) as self._advance:
            while len(self._lines) < len(self._wanted):
                start = len(self._lines)
                self._run_round(_prompts(self._wanted[start : start + round_size], seed), sampling)

    def _run_round(self, prompts: list[Prompt], sampling: Sampling) -> None:
        self._ended.clear()
        groups = self._sampler.sample(prompts, sampling, lambda own: self._take(own.prompt, own.index, own.completion))
        for prompt, completions in zip(prompts, groups, strict=True):  # with those of the other ranks
            for index, completion in enumerate(completions, prompt.first_index):
                self._take(prompt, index, completion)

    def _take(self, prompt: Prompt, index: int, completion: Completion) -> None:
        if (prompt.key.row, index) in self._ended:
            return
        self._ended[prompt.key.row, index] = completion
        self._advance()
        start = len(self._lines)
        while len(self._lines) < len(self._wanted):
            row, next_index = self._wanted[len(self._lines)]
            ended = self._ended.get((row.number, next_index))
            if ended is None:
                break
            self._lines.append(line_of(row, self._sampler.fields(row.ids, ended)))
        if self._file and len(self._lines) > start:
            self._file.append(self._lines[start:])


def _prompts(wanted: list[_Wanted], seed: int) -> list[Prompt]:
    prompts = []
    for _, group in groupby(wanted, lambda each: each.row.number):
        of_row = list(group)
        row, first_index = of_row[0]
        prompts.append(Prompt(row.ids, len(of_row), Key(seed, 1, row.number), first_index, images=row.images))
    return prompts
