"""A checkpoint as an ordinary model, so that it can be evaluated, talked to, exported or trained on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from truetune import console, files
from truetune.config import Settings
from truetune.config.groups.layout import LayoutSettings
from truetune.errors import InputError
from truetune.runs.folder import CHECKPOINT_MODEL, RunFolder, is_checkpoint
from truetune.runs.models.saved import as_begun

_CHECKSUMS = "model.checksums"


def as_model(name: str, trust_remote_code: bool = False, moved_base: str | None = None) -> str:
    """`name` itself, unless it is a checkpoint: then a model folder inside that, written on first use."""
    checkpoint = Path(name).expanduser().absolute()
    if not is_checkpoint(checkpoint):
        _say_if_outdated(RunFolder(checkpoint))
        return name
    target = checkpoint / CHECKPOINT_MODEL
    if (checkpoint / "deepspeed").is_dir():
        raise InputError(f"{name} is in DeepSpeed's format, and can only be resumed. Use the run's result.")
    if not _is_whole(target):
        with FileLock(checkpoint / ".lock"), console.quiet_libraries():
            for leftover in list(checkpoint.glob(f"{files.PARTIAL_PREFIX}*")):
                files.remove(leftover)
            if not _is_whole(target):  # another process may have been first
                if target.is_dir():
                    console.notice(f"{target} does not match its checksums, so it is written again.")
                console.say(f"Writing the checkpoint as a model, in {target}")
                run = RunFolder(checkpoint.parent.parent)
                given = replace(run.settings(), trust_remote_code=trust_remote_code, output_dir=str(run.path))
                _write(run, replace(given, model=moved_base or given.model), target)
    return str(target)


def _say_if_outdated(run: RunFolder) -> None:
    with suppress(InputError):
        if run.exists() and run.has_result() and (step := run.state().outdated_step):
            console.notice(
                f"{run.path} holds the result of step {step:,}. Its extension has not finished: resume it, "
                "or name one of its checkpoints."
            )


def _is_whole(target: Path) -> bool:
    """One that version 0.1.0 wrote has no checksums."""
    record = target.with_name(_CHECKSUMS)
    return target.is_dir() and (not record.exists() or record.read_bytes() == _checksums(target).encode())


def _checksums(folder: Path) -> str:
    return "".join(f"{files.checksum(file)} {file.name}\n" for file in sorted(folder.glob("*.safetensors")))


def _write(run: RunFolder, settings: Settings, target: Path) -> None:
    import torch

    from truetune.distributed.engines.build import build_engine
    from truetune.distributed.world import World
    from truetune.runs.checkpoints import load_checkpoint
    from truetune.runs.resume import check_same_run
    from truetune.runs.saving import save_result
    from truetune.runs.setup import open_run

    plain = vars(LayoutSettings(fast_paths=False))
    config = settings.to_config().updated(**plain)
    setup = open_run(as_begun(config, config), loads_code=False)
    check_same_run(setup, run, trains=False)
    engine = build_engine(
        setup.spec, setup.settings, World(torch.device("cpu")), len(setup.tokenizer), setup.data.marker_token_ids
    )
    load_checkpoint(run, engine, int(target.parent.name.removeprefix("step-")))
    with files.staged(target) as partial:
        save_result(setup, engine, partial)
        files.write_text(target.with_name(_CHECKSUMS), _checksums(partial))
        files.remove(target)
