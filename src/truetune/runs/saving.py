"""Saving the model that is being trained, into a folder that may hold a run or an earlier save."""

import errno
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from truetune import files, passed
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.lending import group_of
from truetune.errors import InputError, RunError, TruetuneError, first_line
from truetune.model.spec import ModelSpec
from truetune.model.weights import fingerprints, tensor_files
from truetune.model.weights.downloads import weight_files
from truetune.model.weights.reader import StoredModel
from truetune.model.weights.tensor_files import LoadsDifferently, open_tensors
from truetune.model.writing.layout import main_dtype
from truetune.model.writing.rounding import share_of_update_kept
from truetune.model.writing.team import ALONE, Team
from truetune.model.writing.tokenizer_files import tokenizer_files
from truetune.model.writing.writer import WriteOptions, write_model, write_share, write_weights
from truetune.notices import notice
from truetune.runs import probe, results
from truetune.runs.checkpoints import check_finite
from truetune.runs.folder import OF_AN_EARLIER_SAVE, RunFolder
from truetune.runs.models.inheritance import as_trained
from truetune.runs.setup import ModelSetup, RunSetup

if TYPE_CHECKING:
    from peft import PeftModel

_WHOLE_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_UNVERIFIED = "unverified"
_ENOUGH_OF_THE_UPDATE = 0.9
_BYTES_OF_A_WEIGHT = 4


def save_result(setup: ModelSetup, engine: Engine, folder: Path, turn_ends: Sequence[int] = ()) -> None:
    """Save the model in a folder, and check it by loading it. Every rank calls this, and nothing is gathered.

    `turn_ends` are the tokens that ended a turn in the rows, where the setup has no data to say so.
    """
    if hasattr(engine.scorer.model, "peft_config"):
        other_kind = _WHOLE_CONFIG
    else:
        other_kind = _ADAPTER_CONFIG
    if (folder / other_kind).exists():
        raise InputError(f"{folder} holds {other_kind}, so it would not load as this model. Choose another folder.")
    partial = folder / f"{files.PARTIAL_PREFIX}result"
    if engine.world.is_main:
        try:
            files.remove(partial)
            partial.mkdir(parents=True)
        except OSError as error:
            raise _not_saved(folder, error) from None
    try:
        with _shared_out(engine, partial) as (model, team):
            if engine.world.is_main:
                _save_as_main(setup, model, team, partial, turn_ends)
            elif model is not None:
                options = WriteOptions(changed=_trained_names(model, setup), may_lack_base=True, team=team)
                with suppress(TruetuneError, OSError), torch.random.fork_rng([]):  # the main rank has the same error
                    write_share(partial, model, setup.spec, options)
    finally:
        if engine.world.is_main:
            files.remove(partial)


def _save_as_main(
    setup: ModelSetup, model: "PreTrainedModel | PeftModel", team: Team, partial: Path, turn_ends: Sequence[int]
) -> None:
    folder = partial.parent
    run = RunFolder(folder)
    try:
        write_result(partial, model, setup, turn_ends, run if run.exists() else None, folder, team)
        if not run.exists() and not isinstance(model, PreTrainedModel):  # a run has had them since it started
            fingerprints.write_fingerprints(partial, {"model": fingerprints.of_base(setup.spec)})
        files.flush_to_disk(partial)
        if run.exists():
            results.keep_before_replacing(run)
        _move_into(folder, partial)
    except LoadsDifferently as error:
        files.remove(folder / _UNVERIFIED)
        partial.rename(folder / _UNVERIFIED)
        raise RunError(
            f"The saved result does not load as the model that was trained: {error}. "
            f"Its files are kept in {folder / _UNVERIFIED}."
        ) from None
    except Exception as error:  # safetensors and tokenizers report a full disk in their own ways
        raise _not_saved(folder, error) from error


def save_weights(setup: ModelSetup, engine: Engine, folder: Path) -> None:
    """Write the weights and their config alone into a new folder, for a server to load. Every rank calls this.

    A run in bf16 computes with its weights rounded to that, so it sends them so, in half the bytes.
    """
    dtype = None
    if setup.config.training.precision == "bf16":
        dtype = torch.bfloat16
    try:
        if engine.world.is_main:
            folder.mkdir(parents=True, exist_ok=True)
        with _shared_out(engine, folder) as (model, team):
            if model is not None:
                options = WriteOptions(changed=_trained_names(model, setup), dtype=dtype, team=team)
                write_weights(folder, model, setup.spec, options)
    except OSError as error:
        raise RunError(f"Could not write the weights to {folder}: {first_line(error)}") from None


def write_result(
    folder: Path,
    model: "PreTrainedModel | PeftModel",
    setup: ModelSetup,
    turn_ends: Sequence[int] = (),
    run: RunFolder | None = None,
    home: Path | None = None,
    team: Team = ALONE,
) -> None:
    """Fill an empty folder with a trained model, and with a few of the examples of its `run`.

    An adapter's base that was passed from Python is kept in `home`: by default, the run's folder or else `folder`.
    """
    spec = as_trained(setup.spec, setup.config, setup.stop_token_ids or turn_ends)
    spec = replace(spec, tokenizer_source=setup.config.model.tokenizer or spec.tokenizer_source)
    if isinstance(model, PreTrainedModel):
        options = WriteOptions(changed=_trained_names(model, setup), may_lack_base=True, team=team)
    else:
        home = home or (run.path if run else folder)
        options = WriteOptions(base_name=passed.kept_in(home, results.lasting_base(spec, run)))
    with torch.random.fork_rng([]):  # peft draws initial values as it loads
        stored = write_model(folder, model, spec, options)
    if stored is not None and not spec.from_scratch:
        _say_if_16_bits_undo_it(stored, spec)
    if isinstance(setup, RunSetup):
        _write_probe(folder, setup)


@contextmanager
def _shared_out(engine: Engine, folder: Path) -> "Iterator[tuple[PreTrainedModel | PeftModel | None, Team]]":
    """Choose the ranks that write in a folder which the main one has made. Those get the whole model, others None."""
    world = engine.world
    check_finite(engine.weight_blocks(), world)
    writers = _writers(engine, folder)
    team = ALONE
    if len(writers) > 1:
        group = group_of(world.control, writers)
        if world.rank in writers:
            team = Team(writers.index(world.rank), len(writers), group)
    with engine.whole_model(writers) as model:
        yield model, team


def _writers(engine: Engine, folder: Path) -> tuple[int, ...]:
    """Return a rank for each file, from those that see the main rank's folder, spread over their machines."""
    world = engine.world
    file_count = math.ceil(_BYTES_OF_A_WEIGHT * engine.parameter_counts[1] / tensor_files.SHARD_BYTES)
    if world.size == 1 or file_count == 1 or hasattr(engine.scorer.model, "peft_config"):
        return (0,)
    mark = folder / world.broadcast(f"{files.PARTIAL_PREFIX}{uuid.uuid4().hex}")
    if world.is_main:
        mark.touch()
    world.barrier()
    able = [rank for rank, sees in enumerate(world.gather(mark.exists())) if sees]
    if world.is_main:
        mark.unlink()
    return tuple(able[:: max(len(able) // file_count, 1)][:file_count])


def _not_saved(folder: Path, error: Exception) -> RunError:
    is_full = os.strerror(errno.ENOSPC) in str(error)
    text = f"Could not save the result in {folder}: {first_line(error)}"
    return RunError(text, code="disk_full" if is_full else "save_failed")


def _trained_names(model: torch.nn.Module, setup: ModelSetup) -> set[str]:
    if not setup.config.trains:
        return set()
    return {name for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad}


def _write_probe(folder: Path, setup: RunSetup) -> None:
    objective = setup.objective
    if objective.writes_answers:  # its examples are samples, which are not known here
        return
    try:
        kept = probe.of_run(setup.data, objective, has_own_loss=setup.loss is not None)
    except (OSError, ValueError) as error:  # the result matters more
        text = f"The run's rows cannot be read again, so an export will be measured on other text: {first_line(error)}"
        notice("no_probe", text)
        return
    for name, rows in kept.items():
        probe.write_probe(folder, rows, name)


def _say_if_16_bits_undo_it(stored: StoredModel, spec: ModelSpec) -> None:
    """Trained weights are saved in fp32, which most engines round to the base's type as they load."""
    with suppress(InputError):  # the base is gone
        base = open_tensors(weight_files(spec.base, spec.revision, download=False))
        dtype = main_dtype(base)
        if dtype == torch.float32:
            kept = None
        else:
            kept = share_of_update_kept(base, stored.tensors, dtype)
        if kept is not None and kept < _ENOUGH_OF_THE_UPDATE:
            name = "bf16" if dtype == torch.bfloat16 else "fp16"
            notice(
                "small_update",
                f"The update is finer than {name}: an engine that loads these fp32 weights in {name} keeps about "
                f"{kept:.0%} of it.",
                remedy=f"Export the result with `dtype={name}`, which rounds in a way that keeps it.",
            )


def _move_into(folder: Path, partial: Path) -> None:
    """Replace an earlier save, with its files that would load in place of these. A licence or a card stays."""
    for stale in [*folder.glob("model*.safetensors*"), *folder.glob("*.jsonl"), *tokenizer_files(folder)]:
        if OF_AN_EARLIER_SAVE.fullmatch(stale.name) and not (partial / stale.name).exists():
            files.remove(stale)
    # With its config in place the folder looks like a model, so that goes last.
    for file in sorted(partial.iterdir(), key=lambda file: file.name in (_WHOLE_CONFIG, _ADAPTER_CONFIG)):
        if file.is_dir():
            files.remove(folder / file.name)
        if file.suffix not in ("", ".md") or not (folder / file.name).exists():
            file.replace(folder / file.name)
