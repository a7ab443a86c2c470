"""What `model` names: a base model, perhaps an adapter on it, and their config. No weights are read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PretrainedConfig

from truetune.errors import InputError, first_line
from truetune.settings import Settings

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class ModelSource:
    base: str
    adapter: str | None
    config: PretrainedConfig
    tokenizer_source: str | None
    revision: str | None = None

    @property
    def text_config(self) -> PretrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def position_limit(self) -> int | None:
        names = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
        limits = (getattr(self.text_config, name, None) for name in names)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def resolve_source(settings: Settings) -> ModelSource:
    settings.need("model")
    name = str(settings.model)
    if settings.from_scratch:
        from truetune.model.scratch import scratch_config, scratch_tokenizer_source

        return ModelSource(name, None, scratch_config(settings), scratch_tokenizer_source(settings))
    _check_local(name)
    adapter_config = _adapter_config(name, settings.model_revision)
    if adapter_config is None:
        return ModelSource(name, None, _config(name, settings.model_revision, settings), name, settings.model_revision)
    base, revision = adapter_config.get("base_model_name_or_path"), adapter_config.get("revision")
    if not base:
        raise InputError(f"{name} is an adapter that does not name its base model in adapter_config.json.")
    has_tokenizer = _find_file(name, "tokenizer_config.json", settings.model_revision) is not None
    return ModelSource(base, name, _config(base, revision, settings), name if has_tokenizer else base, revision)


def _check_local(name: str) -> None:
    folder = Path(name)
    if folder.is_file():
        raise InputError(f"model: {name} is a file. Name the model's folder, or set from_scratch for a config file.")
    if not folder.exists():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"model: the folder {name} does not exist.")
    elif not (folder / "config.json").exists() and not (folder / "adapter_config.json").exists():
        unfinished = (folder / "run.yaml").exists()
        way_out = f" Its run has not finished; resume it with: truetune train {folder / 'run.yaml'}"
        raise InputError(f"model: {name} holds no config.json or adapter_config.json.{way_out * unfinished}")


def _find_file(name: str, filename: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    except Exception:  # loading the config meets the same fault, and reports it
        return None
    return Path(found) if found else None


def _adapter_config(name: str, revision: str | None) -> dict[str, Any] | None:
    if (path := _find_file(name, "adapter_config.json", revision)) is None:
        return None
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from None


def _config(name: str, revision: str | None, settings: Settings) -> PretrainedConfig:
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # transformers and the Hub client raise many kinds
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} comes with code of its own. Read it, then pass --trust_remote_code.") from None
        where = "" if Path(name).is_dir() else " It is not a folder here, nor a Hub model that can be reached."
        raise InputError(f"Cannot load the model {name!r}.{where} ({first_line(error)})") from None
    for key, value in (settings.model_config or {}).items():
        owner = config if hasattr(config, key) else config.get_text_config(decoder=True)
        if not hasattr(owner, key):
            raise InputError(f"model_config: the config of {name} has no {key!r}.")
        setattr(owner, key, value)
    return config
