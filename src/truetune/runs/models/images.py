"""Whether a run's model gets images, settled before any weights load."""

from dataclasses import replace
from typing import Any

from truetune import console
from truetune.config import Settings
from truetune.data.images.processor import ImageProcessor, attach_processor, processor_of, use_processor_template
from truetune.errors import InputError
from truetune.model.spec import ModelSpec
from truetune.model.vision import ImageUse

_SETTINGS = ("processor_kwargs", "freeze_vision_tower")


def with_processor(tokenizer: Any, spec: ModelSpec, settings: Settings) -> Any:
    """The tokenizer, which now carries the model's image processor if there is one."""
    if "vision_config" in spec.config.sub_configs and not settings.from_scratch:
        models, overrides = _with_processor_files(spec), settings.processor_kwargs or {}
        attach_processor(tokenizer, ImageProcessor(models, overrides, settings.trust_remote_code))
    elif changed := settings.changed(*_SETTINGS):
        raise InputError(f"{changed[0]} has no effect: {settings.model} takes no images. Leave it out.")
    return tokenizer


def for_images(spec: ModelSpec, settings: Settings, tokenizer: Any, found: bool | None) -> ModelSpec:
    """`found` says whether the data has images. None: its rows are not known yet."""
    if (processor := processor_of(tokenizer)) is None:
        return spec
    if found is False:
        if changed := settings.changed(*_SETTINGS):
            console.notice(f"The data has no images, so these train nothing: {', '.join(changed)}.")
        return spec
    try:
        if other := settings.changed("deepspeed", "context_parallel_size", "expert_parallel_size"):
            raise InputError(f"Images cannot be used with {other[0]}. Use nproc alone, or with fsdp.")
        if settings.vllm_server_base_url:
            raise InputError("Images are not sent to a vLLM server. Leave vllm_server_base_url out.")
        _ = processor.own
    except InputError:
        if found or settings.changed(*_SETTINGS):
            raise
        return spec
    if found is None and not settings.chat_template:
        use_processor_template(tokenizer)
    return replace(spec, images=ImageUse(processor, required=bool(found)))


def check_sees_alike(ours: ModelSpec, theirs: ModelSpec, setting: str, trust_remote_code: bool) -> None:
    """A teacher or a reference model is given the trained model's image tokens and pixels."""
    if ours.images is None or not ours.images.required:
        return
    if "vision_config" not in theirs.config.sub_configs:
        raise InputError(f"{setting}: {theirs.base} takes no images, and the data has some.")
    processor = ours.images.processor
    other = ImageProcessor(_with_processor_files(theirs), processor.overrides, trust_remote_code)
    if differing := processor.differences(other):
        raise InputError(
            f"{setting}: {theirs.base} prepares images otherwise than {ours.base} does ({', '.join(differing)}), so it "
            "cannot score the same tokens. Name a model with the same image processor."
        )


def _with_processor_files(spec: ModelSpec) -> list[tuple[str, str | None]]:
    return [*([(spec.adapter, spec.adapter_revision)] if spec.adapter else []), (spec.base, spec.revision)]
