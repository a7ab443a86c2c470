"""What `model` names: a base model, perhaps an adapter on it, and their config. No weights are read."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PretrainedConfig
from transformers.models.auto import modeling_auto

from truetune import console
from truetune.config import Settings
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError, first_line, server_message
from truetune.model.capabilities import position_limit, why_not_trainable
from truetune.model.layers.classifier import make_classifier, settle_padding
from truetune.model.vision import ImageUse

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class ModelSpec:
    base: str
    adapter: str | None
    config: PretrainedConfig
    tokenizer_source: str | None
    revision: str | None = None
    adapter_config: dict[str, Any] = field(default_factory=dict)
    adapter_revision: str | None = None
    loaded: Any = None  # the caller's own object, which holds the weights of `base`
    images: ImageUse | None = None  # where the run gives the model images

    @property
    def is_plain_causal_lm(self) -> bool:
        """Whether `AutoModelForCausalLM` loads the whole checkpoint."""
        whole = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(self.config.model_type)
        return whole in (None, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type))

    @property
    def text_config(self) -> PretrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def position_limit(self) -> int | None:
        return position_limit(self.config)


def resolve_source(settings: Settings, moved_base: str | None = None) -> ModelSpec:
    """`moved_base` is where an adapter's base is now, if not where the adapter says."""
    settings.need("model")
    name = str(settings.model)
    if settings.from_scratch:
        from truetune.model.scratch import scratch_config, scratch_tokenizer_source

        return ModelSpec(name, None, scratch_config(settings), scratch_tokenizer_source(settings))
    _check_local(name)
    adapter_config = _adapter_config(name, settings.model_revision)
    if adapter_config is None:
        return ModelSpec(name, None, _config(name, settings.model_revision, settings), name, settings.model_revision)
    base, revision = adapter_config.get("base_model_name_or_path"), adapter_config.get("revision")
    if moved_base:
        base, revision = moved_base, None
    elif base and Path(base).is_absolute() and not Path(base).exists():
        raise InputError(_base_is_gone(name, base))
    if not base:
        raise InputError(f"{name} is an adapter that does not name its base model in adapter_config.json.")
    has_tokenizer = find_file(name, "tokenizer_config.json", settings.model_revision) is not None
    config, tokenizer = _config(base, revision, settings), name if has_tokenizer else base
    if adapter_config.get("task_type") == "SEQ_CLS":
        make_classifier(config, base)
        settle_padding(config, AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=settings.trust_remote_code))
        # peft lists the names of every family's score layer.
        adapter_config["modules_to_save"] = sorted(
            {name for name in adapter_config.get("modules_to_save") or () if "classifier" not in name}
        )
    return ModelSpec(base, name, config, tokenizer, revision, adapter_config, settings.model_revision)


def with_earlier_adapter(settings: Settings, spec: ModelSpec) -> Settings:
    """A run that continues an adapter takes from it what the settings leave open."""
    earlier = spec.adapter_config
    if not (settings.lora_r and settings.trains and earlier.get("peft_type") == "LORA"):
        return settings
    rank, targets = earlier.get("r", 8), earlier.get("target_modules") or []
    if settings.lora_r < rank:
        raise InputError(
            f"{spec.adapter} is an adapter of rank {rank}, which lora_r {settings.lora_r} cannot hold. Continue it "
            f"with --lora_r {rank} or more, or merge it first: truetune export {spec.adapter} --to DIR"
        )
    rslora = settings.use_rslora or bool(earlier.get("use_rslora"))
    scale = earlier.get("lora_alpha", 8) / rank ** (0.5 if earlier.get("use_rslora") else 1)
    narrowed = isinstance(targets, str) or earlier.get("layers_to_transform") or earlier.get("exclude_modules")
    if narrowed and not settings.lora_target_modules:
        console.notice(f"More layers may train than {spec.adapter} has. To choose them, set lora_target_modules.")
    # A pattern cannot be stated as names, so it leaves the default: all linear layers.
    targets = [] if isinstance(targets, str) else [*targets, *(earlier.get("target_parameters") or ())]
    continued = replace(
        settings,
        lora_alpha=settings.lora_alpha or round(scale * settings.lora_r ** (0.5 if rslora else 1), 9),
        lora_target_modules=settings.lora_target_modules or tuple(sorted(set(targets))),
        modules_to_save=settings.modules_to_save or tuple(sorted(earlier.get("modules_to_save") or ())),
        use_dora=settings.use_dora or bool(earlier.get("use_dora")),
        use_rslora=rslora,
    )
    names = ("lora_alpha", "lora_target_modules", "modules_to_save", "use_dora", "use_rslora")
    if taken := [name for name in names if getattr(continued, name) != getattr(settings, name)]:
        console.notice(f"Taken from the adapter in {spec.adapter}: {', '.join(taken)}.")
    return continued


def _base_is_gone(adapter: str, base: str) -> str:
    run = Path(adapter, "run.yaml")
    lasting = ", then ".join(_relinking(run, base)) if run.exists() else "edit the path in its adapter_config.json"
    return (
        f"The base of {adapter}, {base}, does not exist. If it has moved to NEW:\n"
        f"  to export: truetune export {adapter} --model NEW --to DIR\n  for every command: {lasting}"
    )


def _relinking(run: Path, base: str) -> list[str]:
    """An adapter that continues another reaches its base through that one."""
    with suppress(InputError, KeyError, TypeError):
        if (model := read_yaml(run)["model"]) != base and (parent := Path(model, "run.yaml")).exists():
            return [*_relinking(parent, base), f"truetune train {run}"]
    return [f"truetune train {run} --model NEW"]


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


def find_file(name: str, filename: str, revision: str | None) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    except Exception:  # loading the config meets the same fault, and reports it
        return None
    return Path(found) if found else None


def _adapter_config(name: str, revision: str | None) -> dict[str, Any] | None:
    if (path := find_file(name, "adapter_config.json", revision)) is None:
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
        cause = server_message(error) or first_line(error)
        raise InputError(f"Cannot load the model {name!r}.{where} ({cause})") from None
    for key, value in (settings.model_config or {}).items():
        owner = config if hasattr(config, key) else config.get_text_config(decoder=True)
        if not hasattr(owner, key):
            raise InputError(f"model_config: the config of {name} has no {key!r}.")
        try:
            setattr(owner, key, value)
        except Exception as error:  # the config's own validation
            raise InputError(f"model_config: {key} cannot be {value!r}: {' '.join(str(error).split())}") from None
    for size in settings.changed("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"):
        actual = getattr(config.get_text_config(decoder=True), size, None)
        if actual is None and size == "intermediate_size" and hasattr(config, "n_inner"):
            actual = config.n_inner or 4 * config.hidden_size
        if actual != (asked := getattr(settings, size)):
            raise InputError(f"{size} is {asked}, but {name} has {actual}. Leave it out, or set from_scratch.")
    if reason := why_not_trainable(config):
        raise InputError(f"{name} is not a causal language model: {reason}.")
    return config
