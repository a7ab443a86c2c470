"""Writing a checkpoint as a model. Its weights pass through one at a time, and its optimizer's state is not read."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from truetune.config import LayoutSettings
from truetune.distributed.engines.blocks import WEIGHT
from truetune.distributed.engines.checkpoint import UnreadableState
from truetune.distributed.engines.deepspeed import read_zero_weights
from truetune.distributed.engines.engine import ZERO_FOLDER
from truetune.distributed.engines.lending import assign
from truetune.distributed.sharded_loading import ShardedLoader
from truetune.distributed.shards import ShardSpec
from truetune.distributed.world import World
from truetune.errors import InputError, RunError, first_line
from truetune.model.layers.blocks import parameter_places
from truetune.model.weights import fingerprints
from truetune.model.weights.lazy import LazyTensor, value_of
from truetune.model.weights.tensor_files import LoadsDifferently
from truetune.runs import inputs, migrations
from truetune.runs.checkpoints import DamagedCheckpoint, read_progress, verify_checkpoint
from truetune.runs.folder import RunFolder
from truetune.runs.models.saved import as_begun
from truetune.runs.resume import check_same_run
from truetune.runs.saving import write_result
from truetune.runs.setup import RunSetup, open_run

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

_CPU = torch.device("cpu")


def write_as_model(checkpoint: Path, folder: Path, trust_remote_code: bool, moved_base: str | None) -> None:
    """Make a new folder that holds what the checkpoint's run would have saved at that step."""
    run = RunFolder(checkpoint.parent.parent)
    step = int(checkpoint.name.removeprefix("step-"))
    verify_checkpoint(run, step, World(_CPU))
    _, version = read_progress(run, step)
    setup = _open(run, trust_remote_code, moved_base)
    try:
        model = _with_weights(setup, _trained_weights(checkpoint, version))
        migrations.upgrade_weights(model, version)
        folder.mkdir()
        write_result(folder, model, setup, run=run)
        if setup.config.adapter.lora_r:
            fingerprints.write_fingerprints(folder, {"model": fingerprints.of_base(setup.spec)})
    except LoadsDifferently as error:
        raise RunError(f"{checkpoint} would not load as the model that was trained: {error}.") from None
    except UnreadableState as error:
        raise DamagedCheckpoint(run, step, first_line(error)) from None
    except OSError as error:
        raise RunError(f"Could not write {checkpoint} as a model: {first_line(error)}") from None


def _open(run: RunFolder, trust_remote_code: bool, moved_base: str | None) -> RunSetup:
    """Set the run up again, on one process. Its data settles the tokenizer and the stop tokens."""
    config = replace(run.config(), layout=LayoutSettings(fast_paths=False))
    config = config.updated(trust_remote_code=trust_remote_code, output_dir=str(run.path))
    config = inputs.as_started(config.updated(model=moved_base or config.model.model), run)
    try:
        setup = open_run(as_begun(config, config), loads_code=False)
    except InputError as error:
        prefix = "A checkpoint is made a model from its run's data and base, which run.yaml names. "
        raise InputError.from_notice(error.notice, prefix) from None
    check_same_run(setup, run, trains=False)
    return setup


def _trained_weights(checkpoint: Path, version: int) -> dict[str, torch.Tensor]:
    """Return the checkpoint's weights by name. Each is read when it is needed."""
    if (checkpoint / ZERO_FOLDER).is_dir():
        return read_zero_weights(checkpoint)
    weights: dict[str, torch.Tensor] = {}
    for key, stored in migrations.state_reader(checkpoint, version)(checkpoint).items():
        name, _, kind = key.rpartition("/")
        if kind == WEIGHT:
            weights[name] = LazyTensor(stored.shape, stored.dtype, stored.read)
    return weights


def _with_weights(setup: RunSetup, trained: dict[str, torch.Tensor]) -> "PreTrainedModel | PeftModel":
    """Load the run's model, holding only those frozen weights that the result has, and add the trained ones."""
    is_adapter = bool(setup.config.adapter.lora_r)
    # An earlier adapter is merged into the base, or DoRA takes its lengths from it.
    reads_base = bool(setup.spec.adapter) and (setup.config.adapter.use_dora or not is_adapter)

    def held(name: str, shape: torch.Size) -> ShardSpec | None:
        if not reads_base and (is_adapter or name in trained):
            return None
        return ShardSpec.whole(shape)

    loader = ShardedLoader(replace(setup.spec, quantization=None), setup.config, World(_CPU), _CPU)
    with torch.random.fork_rng([]):
        model = loader.load(held, len(setup.tokenizer), setup.marker_token_ids)
    places = parameter_places(model)
    parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            if name not in trained or trained[name].shape != parameter.shape:
                raise UnreadableState(f"it has no {name} of shape {list(parameter.shape)}")
            assign(places[parameter], value_of(trained[name]) if is_adapter else trained[name])
        elif not is_adapter:
            assign(places[parameter], loader.part(name, parameter, ShardSpec.whole(parameter.shape), _CPU))
    return model
