"""The model's own processor, which turns an image into placeholder tokens and pixel values.

It travels with the tokenizer, and is loaded when the first image comes.
"""

import inspect
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune import console
from truetune.compat import processor_without_video
from truetune.core.tree import Image
from truetune.data.images.files import decode, digest_of, name_of, on_white, read_bytes
from truetune.data.schemas.images import ImageSource
from truetune.data.schemas.rows import BadRow
from truetune.data.tokenizers.overrides import find_file
from truetune.errors import InputError, RunError, first_line, require

if TYPE_CHECKING:
    import PIL.Image
    from transformers import PreTrainedTokenizerBase

_ATTRIBUTE = "truetune_image_processor"
_OUTER = "processor_config.json"
_INNER = "preprocessor_config.json"
PROCESSOR_FILES = (_OUTER, _INNER)
_OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class Expansion(NamedTuple):
    """What takes the place of the template's image token."""

    text: str
    placeholders: int


class _Files(NamedTuple):
    """The model that has the processor's files, and their contents by name."""

    name: str
    revision: str | None
    configs: dict[str, Any]


class ImageProcessor:
    """A model's processor, with the run's `processor_kwargs`."""

    def __init__(
        self, models: Sequence[tuple[str, str | None]], overrides: Mapping[str, object], trust_remote_code: bool
    ) -> None:
        """The first of `models`, each a name and a revision, that has a processor's files gives them."""
        self.overrides = dict(overrides)
        self._models = models
        self._trusts = trust_remote_code
        self._process_id = os.getpid()
        self._expansions: dict[tuple[int, int], Expansion] = {}  # by size, which is all that they depend on
        self._examined = lru_cache(16)(self._examine)  # a pair's answers, and a chat's turns, come one after another

    def __deepcopy__(self, memo: object) -> "ImageProcessor":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageProcessor, (self._models, self.overrides, self._trusts)

    @cached_property
    def _found(self) -> _Files:
        for name, revision in self._models:
            files = {each: find_file(name, each, revision) for each in PROCESSOR_FILES}
            with suppress(OSError, ValueError):  # loading the processor meets the same error, and reports it
                configs = {each: json.loads(file.read_bytes()) for each, file in files.items() if file}
                if configs:
                    return _Files(name, revision, configs)
        return _Files(*self._models[-1], {})

    @property
    def identity(self) -> list[Any]:
        """All that decides an image's tokens."""
        return [self._found.configs, self.overrides]

    def differences(self, other: "ImageProcessor") -> list[str]:
        """Return the settings in which two processors differ."""
        ours = self.own.image_processor.to_dict()
        theirs = other.own.image_processor.to_dict()
        return sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))

    @cached_property
    def own(self) -> Any:
        """transformers' processor."""
        require("PIL.Image", "vision", "An image")
        from transformers import AutoProcessor, __version__

        if tuple(map(int, __version__.split(".")[:2])) < (5, 18):  # its models take no features in place of pixels
            raise InputError(f'Images need transformers 5.18 or newer, not {__version__}: pip install ".[vision]"')
        name, revision, _ = self._found
        try:
            with console.quiet_libraries(), processor_without_video() as no_video:
                own = AutoProcessor.from_pretrained(
                    name, revision=revision, trust_remote_code=self._trusts, **no_video, **self.overrides
                )
        except Exception as error:  # transformers and the Hub client raise many kinds
            raise InputError(f"Cannot load the image processor of {name}: {first_line(error)}") from None
        if not (hasattr(own, "image_processor") and getattr(own, "image_token", None)):
            raise InputError(f"{name} has no processor that puts images among its tokens.")
        known = {*own.image_processor.valid_kwargs.__annotations__, *_own_settings(own)}
        known -= {*getattr(own, "images_kwargs", ())}  # the processor sets these at each call
        unknown = sorted(self.overrides.keys() - known)
        if unknown:
            text = f"processor_kwargs: {unknown[0]} cannot be set for {name}. It takes {', '.join(sorted(known))}."
            raise InputError(text, settings=["processor_kwargs"])
        return own

    @property
    def token(self) -> str:
        """What the chat template prints for an image."""
        return str(self.own.image_token)

    @cached_property
    def placeholder_id(self) -> int:
        """The token whose embedding gives way to an image's features."""
        return int(self.own.image_token_ids[0])

    def examine(self, source: ImageSource) -> tuple[Image, Expansion]:
        """Decodes all of it, so that damage shows before training."""
        return self._examined(source, read_bytes(source))

    def _examine(self, source: ImageSource, contents: bytes) -> tuple[Image, Expansion]:
        picture = decode(contents, name_of(source))
        if picture.size not in self._expansions:
            made = self._process(picture, name_of(source), return_text_replacement_offsets=True)
            text = made["text_replacement_offsets"][0][0]["replacement"]
            self._expansions[picture.size] = Expansion(text, int((made["input_ids"] == self.placeholder_id).sum()))
        return Image(digest_of(contents), picture.size, source), self._expansions[picture.size]

    def pixels(self, image: Image) -> dict[str, Any]:
        """Return the arguments of the model's forward that describe this image."""
        try:
            contents = read_bytes(image.source)
            if digest_of(contents) != image.digest:
                raise BadRow(f"{name_of(image.source)} has changed")
            made = self._process(decode(contents, name_of(image.source)), name_of(image.source))
        except BadRow as error:
            raise RunError(f"Since the data was read, {error}.") from None
        return pixel_inputs(made)

    def probe(self) -> tuple[Image, dict[str, Any]]:
        """Return a small picture for the start-up check, and all that the processor makes of it."""
        pillow = require("PIL.Image", "vision", "An image")
        bands = [make("L").resize((160, 96)) for make in (pillow.linear_gradient, pillow.radial_gradient)]
        picture = pillow.merge("RGB", [*bands, bands[0].rotate(180)])
        file = io.BytesIO()
        picture.save(file, "PNG")
        whole = {}
        if hasattr(self.own.image_processor, "do_image_splitting"):
            whole = {"do_image_splitting": False}
        try:
            made = self._process(picture, "a small picture", **whole)
        except BadRow as error:
            raise InputError(f"With these settings, {error}.") from None
        return Image(digest_of(file.getvalue()), picture.size, file.getvalue()), dict(made)

    def write_overrides(self, folder: Path) -> None:
        """Into a copy of the processor's files, so that every program sizes images as training did."""
        if not self.overrides:
            return
        outer = {key: value for key, value in self.overrides.items() if key in _own_settings(self.own)}
        inner = {key: value for key, value in self.overrides.items() if key not in outer}
        configs: dict[str, Any] = {_OUTER: {}} if outer else {}
        configs |= {
            file.name: json.loads(file.read_bytes()) for file in map(folder.joinpath, PROCESSOR_FILES) if file.exists()
        }
        for name, config in configs.items():
            config.update(outer if name == _OUTER else inner)
            config.get("image_processor", {}).update(inner)
            (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    @cached_property
    def _converts_to_rgb(self) -> bool:
        """Learned by trying it: a processor can turn that on at each call, whatever its image processor says."""
        pillow = require("PIL.Image", "vision", "An image")
        picture = pillow.new("RGB", (160, 96), (200, 100, 50))
        expected = self._process(picture, "a small picture")["pixel_values"]
        try:
            made = self.own(images=[[picture.convert("RGBA")]], text=[self.token], return_tensors="pt")
        except Exception:  # each fails on a fourth channel in its own way
            return False
        return bool(made["pixel_values"].equal(expected))

    def _process(self, picture: "PIL.Image.Image", name: str, **options: object) -> Any:
        if picture.mode != "RGB" and not self._converts_to_rgb:
            picture = on_white(picture)
        if os.getpid() != self._process_id:  # OpenMP's threads do not survive a fork
            import torch

            torch.set_num_threads(1)
        try:
            return self.own(
                images=[[picture]], text=[self.token], add_special_tokens=False, return_tensors="pt", **options
            )
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            size = "x".join(map(str, picture.size))
            raise BadRow(f"the model's processor refuses {name} ({size}): {first_line(error)}") from None


def pixel_inputs(made: Mapping[str, object]) -> dict[str, Any]:
    """Return what a processor made of the images, without what it made of the text."""
    return {name: value for name, value in made.items() if name not in _OF_THE_TEXT}


def attach_processor(tokenizer: "PreTrainedTokenizerBase", processor: ImageProcessor) -> None:
    """Keep the processor on its tokenizer, so that the two travel together."""
    setattr(tokenizer, _ATTRIBUTE, processor)


def processor_of(tokenizer: "PreTrainedTokenizerBase") -> ImageProcessor | None:
    """Return the tokenizer's image processor, or None where the model takes no images."""
    return vars(tokenizer).get(_ATTRIBUTE)


def use_processor_template(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Give the tokenizer its processor's template, where it needs that.

    Some vision models keep the template that shows images with their processor alone.
    """
    processor = processor_of(tokenizer)
    if processor and "image" not in str(tokenizer.chat_template):
        with suppress(InputError):  # the first image reports it, and text needs no processor
            tokenizer.chat_template = processor.own.chat_template or tokenizer.chat_template


def _own_settings(processor: Any) -> set[str]:
    """Those of the processor itself, such as `image_seq_len`."""
    return {*inspect.signature(type(processor)).parameters} - {*processor.get_attributes(), "chat_template", "kwargs"}
