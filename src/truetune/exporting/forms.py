"""Writing an export in the form that keeps the most of its run: what it is merged into, and how it is rounded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from truetune import console, files
from truetune.errors import InputError
from truetune.exporting.drift import Drift, Predictions, Yardstick, predict
from truetune.exporting.measuring import make_yardstick
from truetune.exporting.merge import Merged, Unmerged, merge, open_unmerged, quantized_by_run
from truetune.exporting.strangers import Stranger
from truetune.exporting.writer import Writer
from truetune.model.quantization import stored_method
from truetune.model.spec import ModelSpec
from truetune.model.writing.rounding import rounded_at_random, rounded_to_nearest
from truetune.notices import notice
from truetune.runs.folder import run_behind

_SIXTEEN_BITS = {"bf16": torch.bfloat16, "fp16": torch.float16, "f16": torch.float16}
_NEGLIGIBLE_LOSS = 0.02  # as a share of the gain
_ENOUGH_OF_THE_GAIN = 0.9


@dataclass(frozen=True)
class Measured:
    """What was written, and how it compares with the trained model.

    Attributes:
        figures: The details of the rounding, the share of the gain and the losses, in words and by their labels.
    """

    dtype: str
    drift: Drift
    gain_kept: float | None
    figures: dict[str, str]


def write_best(writer: Writer, folder: Path) -> Measured:
    """Merge the model, write it, and measure the files. If rounding has lost some of the gain, try another way."""
    spec = writer.spec
    dequantize = writer.options.dequantize
    if dequantize and not (quantized_by_run(spec) or stored_method(spec.config)):
        raise InputError(f"dequantize has no effect: {spec.name} was not trained on quantised weights.")
    if spec.qat and not writer.merges:
        text = f"The adapter was trained with qat, inside the rounding to {spec.qat}, so it cannot stand alone."
        raise InputError(text, remedy="Choose another `format`.")
    console.say(f"{'Merging' if spec.adapter else 'Loading'} {spec.name}")
    unmerged = open_unmerged(spec)
    yardstick = make_yardstick(unmerged)
    merged, unrounded = _better_merge(unmerged, yardstick, dequantize if writer.merges else True)
    name = writer.type_name(merged)
    if yardstick.start is None and _is_fine_tuned(spec):
        notice(
            "gain_not_measured",
            f"The share of the run's gain that is kept is not measured: the model that {spec.name} started from is "
            "not on this machine, or has changed.",
        )

    as_written = merged.model

    def written(form: Merged) -> Predictions:
        nonlocal as_written
        files.empty(folder)
        as_written = writer.write(form, folder)
        return yardstick.predict(as_written)

    can_lose_update = name in _SIXTEEN_BITS and (spec.adapter or merged.stored_dtype == torch.float32)
    can_lose_update = can_lose_update and writer.merges
    if can_lose_update and yardstick.start is not None:
        exported = _with_better_rounding(merged, name, yardstick, unrounded, written)
    elif can_lose_update and _is_fine_tuned(spec):
        notice("rounded_at_random", "Weights are rounded up or down at random, which keeps a small update on average.")
        exported = written(_at_random(merged, name))
    else:
        exported = written(merged)
    if name == "fp32":
        _say_if_engines_lose_it(merged, yardstick, unrounded)
    _say_if_rounding_lost(name, writer.remedy(), yardstick, unrounded, exported)
    prompter = writer.prompter(folder) if spec.is_chat else None
    if prompter:
        exported = _as_strangers_prompt_it(Stranger(spec, prompter), as_written, yardstick, exported)
    elif spec.is_chat:
        notice(
            "export_has_no_template", "The files hold no chat template, so they are scored on the run's own prompts."
        )
    figures = {"rounding": writer.details(), **yardstick.figures(exported)}
    shown = {label: text for label, text in figures.items() if text}
    return Measured(name, yardstick.drift(exported), yardstick.gain_kept(exported), shown)


def _as_strangers_prompt_it(
    stranger: Stranger, model: PreTrainedModel, yardstick: Yardstick, as_trained: Predictions
) -> Predictions:
    """Score the export on the prompts that its own files make of the rows' messages."""
    stranger.check_template()
    probe = stranger.reprompted(yardstick.probe)
    if probe is None:
        return as_trained
    exported = predict(model, probe)
    kept = yardstick.gain_kept(exported)
    if kept is not None and _lost(yardstick, as_trained, exported) > 1 - _ENOUGH_OF_THE_GAIN:
        notice(
            "gain_lost_to_prompts",
            f"Prompted through its own template, the export keeps only {yardstick.describe(kept)}. With the run's very "
            f"prompts it keeps {yardstick.gain_kept(as_trained):.0%}.",
            remedy="Send the run's system prompt and template variables with each request.",
        )
    return exported


def _better_merge(unmerged: Unmerged, yardstick: Yardstick, dequantize: bool | None) -> tuple[Merged, Predictions]:
    """Choose what a QLoRA adapter is merged into. Returns that model, with its predictions before any rounding."""
    if dequantize or not quantized_by_run(unmerged.spec):
        return merge(unmerged), yardstick.trained
    on_original = merge(open_unmerged(replace(unmerged.spec, quantization=None)))
    predicted = yardstick.predict(on_original.model)
    kept = yardstick.gain_kept(predicted)
    if kept is None:
        outcome = f"has a drift of {yardstick.drift(predicted)}"
    else:
        outcome = f"keeps {yardstick.describe(kept)}"
    if dequantize is False or yardstick.merit(predicted) > yardstick.merit(yardstick.trained):
        notice(
            "merged_into_original",
            f"The adapter was trained on quantised weights, and is merged into the original ones. That {outcome}.",
            remedy="To merge it into the very values that it was trained on, set `dequantize=true`.",
        )
        return on_original, predicted
    notice(
        "merged_into_quantized",
        "The adapter is merged into the quantised values that it was trained on, expanded. "
        f"A merge into the original weights {outcome}.",
        remedy="For that one, set `dequantize=false`.",
    )
    return merge(unmerged), yardstick.trained


def _with_better_rounding(
    merged: Merged, name: str, yardstick: Yardstick, unrounded: Predictions, written: Callable[[Merged], Predictions]
) -> Predictions:
    nearest = written(merged)
    kept = yardstick.gain_kept(nearest)
    if kept is None or _lost(yardstick, unrounded, nearest) <= _NEGLIGIBLE_LOSS:
        return nearest
    at_random = _at_random(merged, name)
    if yardstick.merit(yardstick.predict(at_random.model)) <= yardstick.merit(nearest):
        return nearest
    notice(
        "rounded_at_random",
        f"Rounding each weight to the nearest value in {name} keeps only {yardstick.describe(kept)}. So weights are "
        "rounded up or down at random, from a fixed seed, which keeps a small update on average.",
    )
    return written(at_random)


def _at_random(merged: Merged, name: str) -> Merged:
    return merged.rounded(partial(rounded_at_random, dtype=_SIXTEEN_BITS[name]))


def _is_fine_tuned(spec: ModelSpec) -> bool:
    """Return whether truetune trained the model, starting from other weights."""
    run = run_behind(spec.name)
    return spec.precision is not None and not (run and run.config().model.from_scratch)


def _lost(yardstick: Yardstick, unrounded: Predictions, rounded: Predictions) -> float:
    """Return the share of the gain that rounding has taken."""
    return (yardstick.gain_kept(unrounded) or 0) - (yardstick.gain_kept(rounded) or 0)


def _say_if_rounding_lost(
    name: str, remedy: str, yardstick: Yardstick, unrounded: Predictions, exported: Predictions
) -> None:
    kept = yardstick.gain_kept(exported)
    drift = replace(yardstick, trained=unrounded).drift(exported)
    if kept is not None and _lost(yardstick, unrounded, exported) > 1 - _ENOUGH_OF_THE_GAIN:
        notice("gain_lost", f"In {name}, the export keeps only {yardstick.describe(kept)}.", remedy=remedy)
    elif kept is not None and _lost(yardstick, unrounded, exported) < -1:
        notice(
            "gain_within_noise",
            f"Rounding to {name} moves the score further than the run did, so this is chance and not a better model: "
            f"it keeps {yardstick.describe(kept)}.",
            remedy=remedy,
        )
    elif drift.is_notable:
        notice("export_drifts", f"Rounding to {name} will change some answers: {drift}.", remedy=remedy)


def _say_if_engines_lose_it(merged: Merged, yardstick: Yardstick, unrounded: Predictions) -> None:
    """Most engines load fp32 files in 16 bits, which puts a small update back on the base's own values."""
    name = next((name for name, dtype in _SIXTEEN_BITS.items() if dtype == yardstick.start_dtype), None)
    if name is None:
        return
    loaded = yardstick.predict(merged.rounded(lambda _, weight: rounded_to_nearest(weight, _SIXTEEN_BITS[name])).model)
    kept = yardstick.gain_kept(loaded)
    if kept is not None and _lost(yardstick, unrounded, loaded) > 1 - _ENOUGH_OF_THE_GAIN:
        notice(
            "small_update",
            f"An engine that loads these fp32 files in {name} keeps only {yardstick.describe(kept)}.",
            remedy=f"For such an engine, export with `dtype={name}`, which rounds in a way that keeps it.",
        )
