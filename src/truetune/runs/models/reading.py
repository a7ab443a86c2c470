"""Reading a model's spec from its files, with a command's settings on top. No weights are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from truetune import urls
from truetune.compat import forget_outside_kernels
from truetune.config import ModelSettings, RunConfig, combinations
from truetune.core.prompting import Prompting
from truetune.data.rendering.chat_templates import defaults_of
from truetune.data.rendering.template_defaults import take_defaults
from truetune.data.tokenizers.loading import load_tokenizer
from truetune.errors import InputError, first_line, server_message
from truetune.model import scratch
from truetune.model.capabilities import why_not_trainable
from truetune.model.files import ModelFiles
from truetune.model.head_kinds import SCORE_HEAD, give_score_head, head_of
from truetune.model.saved_spec import SPEC_FILE, Quantization, SavedSpec, read_spec_file
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import stop_token_ids
from truetune.notices import notice
from truetune.objectives import objective_class
from truetune.runs.models.images import attach_image_processor
from truetune.runs.models.saved import check_runs_no_code, saved_spec_in
from truetune.runs.moved import find_model
from truetune.runs.results import result_trained_on

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")


def read_spec(config: RunConfig, loaded: PreTrainedModel | None = None, moved_base: str | None = None) -> ModelSpec:
    """Read the spec of the run, folder or Hub id that `config` names. What the settings leave open is as it was saved.

    Args:
        config: The settings. A checkpoint or an object must have been given a folder, as `runs.opening` does.
        loaded: The caller's own object for that folder.
        moved_base: Where an adapter's base is now, if it has moved.
    """
    settings = config.model
    if settings.from_scratch:
        return _new_model(config)
    files = find_model(settings.name, settings.model_revision, moved_base)
    if files.adapter and urls.is_copy(files.base):  # in a store, it names the run, which may have been extended
        files = replace(files, base=result_trained_on(files.base, Path(files.adapter)))
    saved = _saved_spec(files, settings.trust_remote_code)
    changes = saved.config_changes | (settings.model_config or {})
    model_config = _read_config(files, settings, changes)
    has_own_tokenizer = files.own_file("tokenizer_config.json") is not None
    tokenizer_source = files.name if has_own_tokenizer else files.base
    tokenizer = load_tokenizer(config.model, tokenizer_source, files.revision_of(tokenizer_source))
    stops = stop_token_ids(_generation_config(files, model_config), tokenizer, first=saved.stop_token_ids)
    spec = ModelSpec(
        **vars(files),
        config=model_config,
        prompting=_prompting(config, tokenizer, replace(saved, stop_token_ids=tuple(stops))),
        tokenizer_source=tokenizer_source,
        quantization=_quantization(config, saved),
        qat=settings.qat_over(saved.qat),
        config_changes=changes,
        precision=saved.precision,
        prompt_formats=saved.prompt_formats,
        trust_remote_code=settings.trust_remote_code,
        loaded=loaded,
    )
    attach_image_processor(spec, config)
    _settle_head(spec, config)
    return spec


def _new_model(config: RunConfig) -> ModelSpec:
    if objective_class(config.objective.objective).classifier:
        combinations.check(config)  # it cannot start from scratch
    model_config = scratch.scratch_config(config.model, config.data.max_length)
    tokenizer_source = scratch.scratch_tokenizer_source(config.model)
    tokenizer = load_tokenizer(config.model, tokenizer_source)
    take_defaults(tokenizer)  # they were another model's
    spec = ModelSpec(
        base=config.model.name,
        config=model_config,
        prompting=_prompting(config, tokenizer, SavedSpec()),
        tokenizer_source=tokenizer_source,
        qat=config.model.qat_over(None),
        from_scratch=True,
        trust_remote_code=config.model.trust_remote_code,
    )
    attach_image_processor(spec, config)
    return spec


def _saved_spec(files: ModelFiles, trust_remote_code: bool) -> SavedSpec:
    if Path(files.name).is_dir():
        saved = saved_spec_in(Path(files.name))
    else:
        file = files.own_file(SPEC_FILE)
        saved = read_spec_file(file) if file else SavedSpec()
    if not files.adapter:  # as when another program has merged one, and copied the file
        return replace(saved, quantization=None, config_changes={})
    if not trust_remote_code:
        check_runs_no_code(saved, files.name)
    return saved


def _prompting(config: RunConfig, tokenizer: PreTrainedTokenizerBase, saved: SavedSpec) -> Prompting:
    """The settings come first. Then come the template's own defaults, since those are what other programs see."""
    data = config.data
    in_template = defaults_of(data.chat_template).over(take_defaults(tokenizer))
    system_prompt = data.system_prompt
    if system_prompt is None:
        system_prompt = in_template.system_prompt or saved.system_prompt
    is_chat = not objective_class(config.objective.objective).continues_text
    if not config.trains:
        is_chat = bool(data.chat_template) or (is_chat and saved.is_chat)
    return Prompting(
        tokenizer,
        variables={**saved.template_variables, **in_template.variables, **(data.chat_template_kwargs or {})},
        system_prompt=system_prompt or None,
        date=data.template_date,
        stop_token_ids=saved.stop_token_ids,
        is_chat=is_chat,
        labels=() if config.trains else saved.labels,
    )


def _quantization(config: RunConfig, saved: SavedSpec) -> Quantization | None:
    """An adapter goes on with the rounding that it was trained on, unless the settings choose otherwise."""
    asked = config.adapter
    if asked.quantized or saved.quantization is None:
        return Quantization.of(asked)
    if config.value(saved.quantization.setting) is False:
        return None
    trains_base = asked.freezes or config.training.optim == "adamw_kahan" or config.value("router_bias_update_rate")
    if config.trains and trains_base:
        return None
    if asked.quantize_experts is None:
        return saved.quantization
    return replace(saved.quantization, experts=asked.quantize_experts)


def _settle_head(spec: ModelSpec, config: RunConfig) -> None:
    """The objective, or an adapter's task, can give a language model a reward model's head."""
    objective = config.objective.objective
    if objective_class(objective).classifier or spec.adapter_config.get("task_type") == SCORE_HEAD.peft_task:
        give_score_head(spec.config, spec.tokenizer, spec.name)
    if objective and spec.head is SCORE_HEAD and not objective_class(objective).classifier:
        raise InputError(f"{spec.name} is a reward model, which has no head to train objective {objective} with.")


def _read_config(files: ModelFiles, settings: ModelSettings, changes: dict[str, Any]) -> PretrainedConfig:
    name = files.base
    try:
        config = AutoConfig.from_pretrained(name, revision=files.revision, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # transformers and the Hub client raise many kinds
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} comes with code of its own.", remedy="Read it, then pass `trust_remote_code=true`."
            ) from None
        where = " It is not a folder here, nor a Hub model that can be reached."
        if Path(name).is_dir():
            where = ""
        cause = server_message(error) or first_line(error)
        raise InputError(f"Cannot load the model {name!r}.{where} ({cause})") from None
    if not settings.trust_remote_code:
        _ignore_named_kernels(config, name)
    _change(config, changes, name)
    _check_sizes(config, settings, name)
    reason = why_not_trainable(config)
    if reason and head_of(config) is not SCORE_HEAD:  # any classifier can score, an encoder too
        raise InputError(f"{name} is not a causal language model: {reason}.")
    return config


def _ignore_named_kernels(config: PretrainedConfig, name: str) -> None:
    """A config.json can choose a kernel that transformers would download and run. Its own give the same result."""
    ignored = forget_outside_kernels(config)
    if ignored:
        notice("kernel_ignored", f"The config of {name} asks for {', '.join(ignored):.200}, which is not used.")


def _change(config: PretrainedConfig, changes: dict[str, Any], name: str) -> None:
    for key, value in changes.items():
        if hasattr(config, key):
            owner = config
        else:
            owner = config.get_text_config(decoder=True)
        if not hasattr(owner, key):
            raise InputError(f"model_config: the config of {name} has no {key!r}.", settings=["model_config"])
        try:
            setattr(owner, key, value)
        except Exception as error:  # the config's own validation
            raise InputError(
                f"model_config: {key} cannot be {value!r}: {' '.join(str(error).split())}", settings=["model_config"]
            ) from None


def _check_sizes(config: PretrainedConfig, settings: ModelSettings, name: str) -> None:
    for size in settings.changed(*_SIZES):
        actual = getattr(config.get_text_config(decoder=True), size, None)
        if actual is None and size == "intermediate_size" and hasattr(config, "n_inner"):
            actual = config.n_inner or 4 * config.hidden_size
        asked = getattr(settings, size)
        if actual != asked:
            raise InputError(
                f"{size} is {asked}, but {name} has {actual}.",
                settings=[size],
                remedy="Leave it out, or set `from_scratch`.",
            )


def _generation_config(files: ModelFiles, config: PretrainedConfig) -> GenerationConfig | PretrainedConfig:
    """Return what names the model's own end tokens, as transformers finds it."""
    file = files.file("generation_config.json")
    if file is None:
        if stop_token_ids(config):
            return config
        return config.get_text_config(decoder=True)
    try:
        return GenerationConfig.from_pretrained(file.parent, file.name)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot load {file}: {first_line(error)}") from None
