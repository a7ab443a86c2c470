"""What an export is measured on, and against: the run's own rows, and the model that the run started from."""

from dataclasses import replace

import torch
from jinja2 import TemplateSyntaxError
from transformers import PreTrainedModel

from truetune.config import RunConfig
from truetune.errors import InputError, first_line
from truetune.exporting.drift import Yardstick, predict
from truetune.exporting.merge import Unmerged, merge, open_unmerged
from truetune.exporting.rows import QUESTION, find_probe
from truetune.model.spec import ModelSpec
from truetune.model.weights.downloads import weight_files
from truetune.model.writing.layout import main_dtype
from truetune.model.writing.writer import weights_of
from truetune.runs import inputs
from truetune.runs.folder import run_behind
from truetune.runs.models.reading import read_spec
from truetune.runs.moved import find_model
from truetune.runs.probe import Probe

_WEIGHTS_TIMES_TOKENS = 10**12  # of one pass over the probe, which runs on the CPU
_FEWEST_TOKENS = 2048


def make_yardstick(unmerged: Unmerged, probe: Probe | None = None) -> Yardstick:
    """Run the model as it was trained, and the one that its run started from, on `probe` or else the best there is."""
    spec = unmerged.spec
    weight_count = sum(weight.numel() for weight in unmerged.bare.parameters())
    probe = (probe or find_probe(spec)).limited(max(_WEIGHTS_TIMES_TOKENS // weight_count, _FEWEST_TOKENS))
    trained = predict(unmerged.model, probe)
    if trained.distributions.isnan().any() or trained.values.isnan().any():
        raise InputError(f"{spec.name} predicts values that are not finite, so its weights are broken.")
    start = (unmerged.bare, main_dtype(unmerged.base.tensors)) if spec.adapter else _start_of_run(unmerged)
    yardstick = Yardstick(probe, trained, has_labels=bool(spec.prompting.labels))
    if start is None:
        return yardstick
    model, dtype = start
    return replace(yardstick, start=predict(model, probe), start_dtype=dtype)


def check_template(spec: ModelSpec) -> None:
    """Refuse a chat template that no program could use, such as one whose file was cut short."""
    if not spec.is_chat:
        return
    try:
        spec.tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], tokenize=False)
    except TemplateSyntaxError as error:
        raise InputError(f"The chat template of {spec.name} is not valid Jinja: {first_line(error)}") from None
    except Exception:  # a sound template may refuse this chat, in any way
        return


def _start_of_run(unmerged: Unmerged) -> tuple[PreTrainedModel, torch.dtype] | None:
    """Return the model that a whole model's run started from, and its stored type, if it is on this machine unchanged.

    What the run added, such as a score layer or a larger embedding, is the trained model's own.
    """
    run = run_behind(unmerged.spec.name)
    if run is None:
        return None
    try:
        config = inputs.as_started(run.config(), run)
        if config.model.from_scratch:
            return None
        files = find_model(config.model.name, config.model.model_revision)
        if not weight_files(files.base, files.revision, download=False) or inputs.changed_start(run, "model", config):
            return None
        named = RunConfig.of(model=config.model.name, model_revision=config.model.model_revision, num_train_epochs=0)
        spec = read_spec(named.updated(trust_remote_code=unmerged.spec.trust_remote_code))
        start = merge(open_unmerged(replace(spec, quantization=None)))
    except InputError:
        return None
    earlier = weights_of(start.model)
    weights = weights_of(unmerged.model)
    weights |= {
        name: earlier[name] for name in weights if name in earlier and earlier[name].shape == weights[name].shape
    }
    return unmerged.base.model(weights), start.stored_dtype
