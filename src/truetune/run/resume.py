"""Whether the settings in hand continue the run that a folder holds."""

from dataclasses import replace
from typing import Any

from truetune.errors import InputError
from truetune.run.folder import RunFolder
from truetune.run.job import Job
from truetune.settings import Settings, to_plain
from truetune.settings.schema import FIELDS

# These name files, which may move. What is in them is covered by the data's fingerprint.
_BY_CONTENT = ("data", "eval_data", "chat_template", "tokenizer")
_LAYOUT = ("device", "nproc", "fsdp", "tensor_parallel_size", "pipeline_parallel_size", "deepspeed", "packing")


def with_earlier_choices(settings: Settings, earlier: Settings) -> Settings:
    """What was fitted to the machine stays as it was, so that a resumed run ends with the same bits."""
    same_layout = all(getattr(settings, name) == getattr(earlier, name) for name in _LAYOUT)
    names = ("precision", "micro_batch_tokens", "gradient_checkpointing") if same_layout else ("precision",)
    kept: dict[str, Any] = {name: getattr(earlier, name) for name in names if getattr(settings, name) is None}
    return replace(settings, **kept)


def check_same_run(job: Job, folder: RunFolder) -> None:
    now, earlier = to_plain(job.settings), to_plain(folder.settings())
    changed = [name for name in FIELDS if now[name] != earlier[name] and not FIELDS[name].metadata["free"]]
    same_data = job.data.fingerprint == folder.state().data_fingerprint
    differences = [
        f"{name} was {earlier[name]}, and is now {now[name]}"
        for name in changed
        if not (same_data and name in _BY_CONTENT)
    ]
    if not same_data and not differences:
        differences = ["the data's contents, or the tokenizer or template that reads them, have changed"]
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{folder.path} holds another run, which is left as it is:{listed}\n"
            f"Choose another output_dir, or go on with that run: truetune train {folder.path / 'run.yaml'}"
        )
