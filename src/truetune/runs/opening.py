"""Opening a model, whatever names it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune import storage
from truetune.config import RunConfig
from truetune.config.paths import refuse_other_urls
from truetune.errors import InputError
from truetune.runs.checkpoint_model import as_model
from truetune.runs.folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from truetune.model.spec import ModelSpec


def open_model(
    model: "str | Path | PreTrainedModel",
    trust_remote_code: bool = False,
    moved_base: str | None = None,
    revision: str | None = None,
) -> "ModelSpec":
    """Open a model as it was saved. No weights load.

    Args:
        model: A run, a checkpoint, a model's folder, a Hub id, a URL of one, or a model that transformers or peft has
            loaded.
        trust_remote_code: Let code that comes with the model run. A folder's own files can never allow that.
        moved_base: Where an adapter's base is now, if it has moved.
        revision: The branch, tag or commit of a Hub id.

    Returns:
        The model's spec, which `model.loading.load_for_inference` loads.

    Examples:
        >>> open_model("runs/router/checkpoints/step-200").prompting.system_prompt
        'Name the team that gets this ticket.'
    """
    # These import transformers, which is slow.
    from truetune.runs.inputs import check_base
    from truetune.runs.models.loaded import with_folders
    from truetune.runs.models.reading import read_spec
    from truetune.runs.results import result_trained_on

    settings: dict[str, Any] = {"model": model}
    if isinstance(model, str | Path):
        refuse_other_urls(model=model)
        settings["model"] = storage.fetch(model)
    else:
        settings = with_folders({}, settings, resumes=False)
    if moved_base:
        moved_base = as_model(storage.fetch(moved_base), trust_remote_code)
    name = as_model(os.path.expanduser(settings.pop("model")), trust_remote_code, moved_base)  # noqa: PTH111
    if moved_base:
        moved_base = result_trained_on(moved_base, Path(name))
    run = RunFolder(name)
    if run.exists() and run.is_active() and run.state().status == "running":
        raise InputError(f"The run in {name} is still training. Wait until it has finished.")
    config = RunConfig.of(**settings, model=name, trust_remote_code=trust_remote_code, num_train_epochs=0)
    config = config.with_defaults(model_revision=revision)
    spec = read_spec(config, moved_base=moved_base)
    check_base(spec)
    return spec
