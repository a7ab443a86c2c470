"""Whether a run's model gets images, settled before any weights load."""

from dataclasses import replace

from truetune.config import RunConfig, combinations
from truetune.config.rules import Fact
from truetune.data.images.processor import ImageProcessor, attach_processor, processor_of, use_processor_template
from truetune.errors import InputError
from truetune.model.spec import ModelSpec
from truetune.model.vision import ImageUse
from truetune.notices import notice

_IMAGE_SETTINGS = ("processor_kwargs", "freeze_vision_tower")


def attach_image_processor(spec: ModelSpec, config: RunConfig) -> None:
    """Put the model's image processor on its tokenizer, if it has one."""
    if _has_vision(spec) and not spec.from_scratch:
        overrides = config.data.processor_kwargs or {}
        attach_processor(spec.tokenizer, ImageProcessor(_processor_sources(spec), overrides, spec.trust_remote_code))
        return
    given = config.changed(*_IMAGE_SETTINGS)
    if given:
        raise InputError(f"{given[0]} has no effect: {spec.name} takes no images. Leave it out.", settings=given)


def for_images(spec: ModelSpec, config: RunConfig, has_images: bool | None) -> ModelSpec:
    """Return the spec with its use of images. `has_images` is about the data: None if its rows are not known yet."""
    processor = processor_of(spec.tokenizer)
    if processor is None:
        return spec
    given = config.changed(*_IMAGE_SETTINGS)
    if has_images is False:
        if given:
            notice("no_images", f"The data has no images, so these train nothing: {', '.join(given)}.", settings=given)
        return spec
    try:
        _check_takes_images(config, processor)
    except InputError:
        if has_images or given:
            raise
        return spec
    if has_images is None and not config.data.chat_template:
        use_processor_template(spec.tokenizer)
    return replace(spec, images=ImageUse(processor, required=bool(has_images)))


def check_sees_alike(ours: ModelSpec, theirs: ModelSpec, setting: str) -> None:
    """Refuse a teacher or a reference model that cannot take the trained model's image tokens and pixels."""
    if ours.images is None or not ours.images.required:
        return
    if not _has_vision(theirs):
        raise InputError(f"{setting}: {theirs.base} takes no images, and the data has some.")
    processor = ours.images.processor
    other = ImageProcessor(_processor_sources(theirs), processor.overrides, theirs.trust_remote_code)
    differing = processor.differences(other)
    if differing:
        raise InputError(
            f"{setting}: {theirs.base} prepares images otherwise than {ours.base} does ({', '.join(differing)}), so it "
            "cannot score the same tokens. Name a model with the same image processor."
        )


def _check_takes_images(config: RunConfig, processor: ImageProcessor) -> None:
    reason = combinations.why_not(Fact.IMAGES, config)
    if reason:
        raise InputError.from_notice(reason)
    _ = processor.own  # it raises if the processor cannot be loaded


def _has_vision(spec: ModelSpec) -> bool:
    return "vision_config" in spec.config.sub_configs


def _processor_sources(spec: ModelSpec) -> list[tuple[str, str | None]]:
    """Where to look for the processor's files, each with its revision."""
    if spec.adapter:
        return [(spec.adapter, spec.adapter_revision), (spec.base, spec.revision)]
    return [(spec.base, spec.revision)]
