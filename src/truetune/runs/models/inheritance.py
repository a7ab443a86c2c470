"""What a run takes from the model that it starts from, and what it hands on to its result."""

from collections.abc import Sequence
from dataclasses import replace

from truetune.config import RunConfig, combinations
from truetune.data.preparation import uses_token_files
from truetune.data.rendering.chat_templates import defaults_of
from truetune.data.wording import quoted
from truetune.errors import InputError
from truetune.model.head_kinds import TOKEN_LAYER
from truetune.model.spec import ModelSpec
from truetune.model.stop_tokens import stop_token_ids
from truetune.notices import notice, send
from truetune.objectives import objective_class
from truetune.runs.facts import facts_of
from truetune.runs.models.saved import prompt_formats, shared_system_prompts

_USUAL_RANK = 16
_PEFT_RANK = 8  # peft's defaults
_PEFT_ALPHA = 8


def with_inherited(config: RunConfig, spec: ModelSpec) -> RunConfig:
    """Fill in the settings that `config` leaves to the model, so that run.yaml has them, and say which they are."""
    config = _with_quantization(config, spec)
    if spec.qat and not config.model.qat:
        text = f"Taken from the run in {spec.name}: qat {spec.qat}."
        notice("inherited", text, remedy="For its weights before that rounding, set `qat=off`.")
        config = config.updated(qat=spec.qat)
    config = _with_system_prompt(config, spec)
    _say_missing_formats(config, spec)
    taken = config.updated(
        model_config=spec.config_changes or config.model.model_config,
        chat_template_kwargs=dict(spec.prompting.variables) or config.data.chat_template_kwargs,
    )
    _say_taken(config, taken, f"the run in {spec.name}", ("model_config", "chat_template_kwargs"))
    if config.trains and config.adapter.lora_r and spec.adapter_config.get("peft_type") == "LORA":
        return _with_earlier_adapter(taken, spec)
    return taken


def as_trained(spec: ModelSpec, config: RunConfig, turn_ends: Sequence[int] = ()) -> ModelSpec:
    """Return the spec that a run's result has, once its data has settled the objective.

    `turn_ends` are the tokens that the data ends turns with.
    """
    spec = spec.prompted(
        date=config.data.template_date,
        stop_token_ids=tuple(stop_token_ids(first=[*turn_ends, *spec.prompting.stop_token_ids])),
    )
    if not config.trains:
        return spec
    spec = replace(spec, precision=config.training.precision, prompt_formats=prompt_formats(config.data))
    if objective_class(config.objective.objective).continues_text:
        return spec.prompted(is_chat=False, system_prompt=None)
    return spec


def with_default_system_prompt(spec: ModelSpec, config: RunConfig, of_every_row: str | None) -> ModelSpec:
    """Choose the system message that a run's result gives to a chat that has none.

    `of_every_row` is the one that all its training chats had, if they had the same. Else the settings decide.
    """
    if not config.trains or objective_class(config.objective.objective).continues_text:
        return spec
    prompts = shared_system_prompts(config.data)
    if config.rewards.has_agent:  # it writes its own prompts, and is served those that it trained on
        of_every_row = None
    if of_every_row and prompts != {of_every_row} and config.data.system_prompt != "":
        notice(
            "system_prompt_of_rows",
            f"Every chat has the same system message, so it is saved as the result's default: {quoted(of_every_row)}.",
            remedy="For none, make `system_prompt` an empty text.",
        )
        return spec.prompted(system_prompt=of_every_row)
    if len(prompts) == 1:
        return spec.prompted(system_prompt=prompts.pop())
    notice(
        "no_default_system_prompt",
        "The sources have different values of system_prompt, so the result has no default system message.",
        settings=["system_prompt"],
    )
    return spec.prompted(system_prompt=None)


def _with_quantization(config: RunConfig, spec: ModelSpec) -> RunConfig:
    quantization = spec.quantization
    if quantization is not None and not config.adapter.quantized:
        text = f"Taken from the run in {spec.name}: {quantization.setting}."
        notice("inherited", text, remedy=f"For the base's own weights, set `{quantization.setting}=false`.")
        config = config.updated(**quantization.to_settings())
    reason = combinations.needs_adapter(config, facts_of(spec, config))
    if reason is None:
        return config
    if not spec.adapter:
        send(replace(reason, text=f"{reason.text} Its rank is {_USUAL_RANK}."))
        return config.updated(lora_r=_USUAL_RANK)
    rank = spec.adapter_config.get("r", _PEFT_RANK)
    notice("inherited", f"The adapter in {spec.adapter} goes on training, with lora_r {rank}.", settings=["lora_r"])
    return config.updated(lora_r=rank)


def _say_missing_formats(config: RunConfig, spec: ModelSpec) -> None:
    """Say so where rows lack the model's `prompt_format`, or held-out rows lack that of the training rows."""
    formats = prompt_formats(config.data)
    if set(formats).isdisjoint(spec.prompt_formats):
        spec.say_prompt_formats(remedy="If the rows are not in that form, give it as `prompt_format`.")
    held_out = config.data.eval_data
    if formats and held_out and not prompt_formats(replace(config.data, data=held_out)):
        notice(
            "prompt_format_unused",
            f"The training prompts have the form {quoted(formats[0])}, which is not applied to the held-out rows.",
            remedy="If those are not in that form, give it as `prompt_format`.",
        )


def _with_system_prompt(config: RunConfig, spec: ModelSpec) -> RunConfig:
    prompt = spec.prompting.system_prompt
    if not spec.prompting.is_chat or uses_token_files(config.data.data):  # only a chat has a system message
        return config.updated(system_prompt=config.data.system_prompt or None)
    if prompt is None or config.data.system_prompt is not None:
        return config
    template = config.data.chat_template
    if defaults_of(template).system_prompt:
        origin = "the chat template"
    else:
        origin = f"the run in {spec.name}"
    notice(
        "inherited",
        f"Taken from {origin}: system_prompt {quoted(prompt)}.",
        remedy="For none, make `system_prompt` an empty text.",
    )
    return config.updated(system_prompt=prompt)


def _with_earlier_adapter(config: RunConfig, spec: ModelSpec) -> RunConfig:
    """A run that continues an adapter takes from it what the settings leave open."""
    asked = config.adapter
    earlier = spec.adapter_config
    rank = int(asked.lora_r or 0)
    earlier_rank = earlier.get("r", _PEFT_RANK)
    if rank < earlier_rank:
        raise InputError(
            f"{spec.adapter} is an adapter of rank {earlier_rank}, which lora_r {rank} cannot hold.",
            remedy=f"Continue it with `lora_r={earlier_rank}` or more, or merge it first with truetune export.",
        )
    use_rslora = asked.use_rslora or bool(earlier.get("use_rslora"))
    scale = earlier.get("lora_alpha", _PEFT_ALPHA) / _divisor(earlier_rank, bool(earlier.get("use_rslora")))
    continued = config.updated(
        lora_alpha=asked.lora_alpha or round(scale * _divisor(rank, use_rslora), 9),
        lora_target_modules=asked.lora_target_modules or _earlier_targets(spec),
        modules_to_save=asked.modules_to_save or _still_there(earlier.get("modules_to_save") or (), spec),
        use_dora=asked.use_dora or bool(earlier.get("use_dora")),
        use_rslora=use_rslora,
    )
    names = ("lora_alpha", "lora_target_modules", "modules_to_save", "use_dora", "use_rslora")
    _say_taken(config, continued, f"the adapter in {spec.adapter}", names)
    return continued


def _divisor(rank: int, use_rslora: bool) -> float:
    """LoRA's scale is alpha over this."""
    return rank**0.5 if use_rslora else rank


def _earlier_targets(spec: ModelSpec) -> tuple[str, ...]:
    earlier = spec.adapter_config
    targets = earlier.get("target_modules") or []
    is_pattern = isinstance(targets, str)
    if is_pattern or earlier.get("layers_to_transform") or earlier.get("exclude_modules"):
        notice(
            "more_layers",
            f"More layers may train than {spec.adapter} has.",
            remedy="To choose them, set `lora_target_modules`.",
        )
    if is_pattern:  # it cannot be stated as names, so the default stays: all linear layers
        return ()
    return _still_there([*targets, *(earlier.get("target_parameters") or ())], spec)


def _still_there(modules: Sequence[str], spec: ModelSpec) -> tuple[str, ...]:
    """A language model that becomes a reward model loses its head."""
    return tuple(sorted({name for name in modules if spec.head.predicts_tokens or name != TOKEN_LAYER}))


def _say_taken(before: RunConfig, after: RunConfig, origin: str, names: Sequence[str]) -> None:
    taken = [name for name in names if before.value(name) != after.value(name)]
    if taken:
        notice("inherited", f"Taken from {origin}: {', '.join(taken)}.", settings=taken)
