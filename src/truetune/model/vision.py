"""Images into a model: each is encoded once, and its features take the place of its placeholder tokens."""

import inspect
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.core.batch import Batch, BatchImages, Indices, to_device
from truetune.core.tree import Image
from truetune.data.images.processor import ImageProcessor
from truetune.model.capabilities import tower_modules
from truetune.model.layers.attention import AttentionCall, Kernel

CACHE_BYTES = 256 << 20  # of a frozen tower's features, on the host
_FEATURES = ("pooler_output", "deepstack_features")
_GRID = "image_grid_thw"
_MOST_LOADERS = 8


class ImageUse(NamedTuple):
    """How a run gives its model images."""

    processor: ImageProcessor
    required: bool  # the data has images. Otherwise a model that fails with them still trains on text.


class Encoded(NamedTuple):
    """What the vision tower made of one image."""

    output: Callable[..., Any]  # the class of the tower's output
    features: dict[str, Any]  # tensors, or lists of them
    grid: Tensor | None  # for the models whose positions follow an image's rows and columns
    size: int  # in bytes


@dataclass(eq=False)
class Vision:
    """Images are encoded one at a time, so their features do not depend on the batch or the layout."""

    base: PreTrainedModel
    use: ImageUse
    device: torch.device
    bidirectional: bool = False  # an image's tokens all see each other, as the start-up check finds

    def __post_init__(self) -> None:
        self._cache: OrderedDict[Image, Encoded] = OrderedDict()
        self._cached_bytes = 0
        self._towers = list(tower_modules(self.base).values())

    @cached_property
    def token_types(self) -> str | None:
        """The argument of the model's forward that marks the placeholders."""
        known = inspect.signature(self.base.base_model.forward).parameters
        return next((name for name in ("mm_token_type_ids", "token_type_ids") if name in known), None)

    @cached_property
    def _loaders(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_LOADERS), "truetune-images")

    def load_ahead(self, images: BatchImages) -> None:
        """Start to read and resize, in other threads."""
        for image in dict.fromkeys(span.image for span, _ in images.placed):
            if image not in self._cache:
                images.pixels[image] = self._loaders.submit(self.use.processor.pixels, image)

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """Yield the arguments of the model's forward that images add or change."""
        assert batch.images is not None
        images = batch.images
        token = self.use.processor.placeholder_id
        encoded = self._encode_all(images)
        marks = np.zeros(batch.tokens, dtype=bool)
        for places in images.placeholders(token):
            marks[places] = True
        is_image = to_device(torch.from_numpy(marks).view(batch.input_ids.shape), self.device)
        inputs: dict[str, Any] = {
            "mm_encoder_outputs": self._joined([encoded[span.image] for span, _ in images.placed])
        }
        if hasattr(self.base.base_model, "get_rope_index"):
            inputs["position_ids"] = self._positions(batch, marks, encoded)
        if self.token_types and batch.segments is None:
            inputs[self.token_types] = is_image.long()
        with ExitStack() as stack:
            # A sampled sequence can hold a placeholder that has no image. It is a token like any other.
            stray = (batch.input_ids == token) & ~is_image
            if stray.any():
                inputs["input_ids"] = batch.input_ids.masked_fill(stray, 0)
                embedding = self.base.get_input_embeddings()
                stack.enter_context(
                    embedding.register_forward_pre_hook(lambda _, ids: ids[0].masked_fill(stray, token))
                )
            yield inputs

    def for_generation(self, images: Sequence[Image]) -> dict[str, Any]:
        """Return the arguments of `generate` that stand for these images, in order."""
        encoded = {image: self._encode(image, None) for image in dict.fromkeys(images)}
        inputs: dict[str, Any] = {"mm_encoder_outputs": self._joined([encoded[image] for image in images])}
        grids = _grids([encoded[image] for image in images])
        if grids:
            inputs[_GRID] = torch.cat(grids).to(self.device)
        return inputs

    def attention(self, kernel: Kernel, batch: Batch) -> Kernel:
        """Return `kernel`, extended if need be so that an image's tokens see each other."""
        if not self.bidirectional or batch.images is None:
            return kernel
        blocks = []  # each run of placeholders, with all that comes before it on its path
        placeholders = batch.images.placeholders(self.use.processor.placeholder_id)
        for (span, place), places in zip(batch.images.placed, placeholders, strict=True):
            for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                blocks.append((run, place[: span.start + run[-1] + 1 - places[0]]))
        return partial(_with_image_blocks, kernel, _Blocks.of(blocks, self.device))

    def _encode_all(self, images: BatchImages) -> dict[Image, Encoded]:
        distinct = dict.fromkeys(span.image for span, _ in images.placed)
        return {image: self._encode(image, images.pixels.pop(image, None)) for image in distinct}

    def _encode(self, image: Image, loading: Future[dict[str, Tensor]] | None) -> Encoded:
        frozen = not any(weight.requires_grad for tower in self._towers for weight in tower.parameters())
        if frozen and image in self._cache:
            self._cache.move_to_end(image)
            return self._cache[image]
        if loading:
            pixels = loading.result()
        else:
            pixels = self.use.processor.pixels(image)
        with _in_eval_mode(self._towers if frozen else []):
            on_device = {name: to_device(value, self.device) for name, value in pixels.items()}
            output = self.base.base_model.get_image_features(**on_device, return_dict=True)
        features = {name: output[name] for name in _FEATURES if name in output}
        if not frozen:
            self._cache.clear()
            self._cached_bytes = 0
            return Encoded(type(output), features, pixels.get(_GRID), 0)
        return self._remember(image, Encoded(type(output), features, pixels.get(_GRID), 0))

    def _remember(self, image: Image, encoded: Encoded) -> Encoded:
        """Keep a copy on the host, and drop those that were used longest ago."""
        sizes: list[int] = []

        def kept(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor.to("cpu", copy=True)

        features = {name: _each(kept, value) for name, value in encoded.features.items()}
        encoded = Encoded(encoded.output, features, encoded.grid, sum(sizes))
        self._cache[image] = encoded
        self._cached_bytes += encoded.size
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return encoded

    def _joined(self, encoded: list[Encoded]) -> dict[str, Any]:
        """As if the tower had seen all these images in one call."""

        def sent(tensor: Tensor) -> Tensor:
            if tensor.device.type == "cpu":
                return to_device(tensor, self.device)
            return tensor

        fields = {}
        for name in encoded[0].features:
            fields[name] = _concatenated([_each(sent, each.features[name]) for each in encoded])
        return {"image": encoded[0].output(**fields)}

    def _positions(self, batch: Batch, marks: np.ndarray, encoded: dict[Image, Encoded]) -> Tensor:
        """`[3, rows, width]`: each path has the positions that the model gives it alone."""
        assert batch.images is not None
        positions = batch.position_ids.flatten().repeat(3, 1)
        for path, place in batch.images.paths:
            grids = _grids([encoded[span.image] for span in path.images])
            own, _ = self.base.base_model.get_rope_index(
                torch.from_numpy(path.tokens)[None],
                mm_token_type_ids=torch.from_numpy(marks[place]).long()[None],
                image_grid_thw=torch.cat(grids),
            )
            positions[:, to_device(torch.from_numpy(place), self.device)] = to_device(own[:, 0], self.device)
        return positions.view(3, *batch.position_ids.shape)


class _Blocks(NamedTuple):
    """The places of each image's tokens, and of all the tokens that those see."""

    queries: Tensor
    keys: Tensor
    query_sizes: list[int]
    key_sizes: list[int]

    @classmethod
    def of(cls, blocks: list[tuple[Indices, Indices]], device: torch.device) -> "_Blocks":
        queries, keys = zip(*blocks, strict=True)
        return cls(
            queries=to_device(torch.from_numpy(np.concatenate(queries)), device),
            keys=to_device(torch.from_numpy(np.concatenate(keys)), device),
            query_sizes=list(map(len, queries)),
            key_sizes=list(map(len, keys)),
        )


@torch.compiler.disable
def _with_image_blocks(
    kernel: Kernel, blocks: _Blocks, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall
) -> Tensor:
    """Any causal kernel, with the rows of image tokens computed again so that they see all of their image."""
    if call.softcap or call.chunk or call.sinks is not None:
        raise NotImplementedError("its attention among image tokens is of an unknown kind")
    queries = query.index_select(2, blocks.queries).split(blocks.query_sizes, 2)
    keys = key.index_select(2, blocks.keys).split(blocks.key_sizes, 2)
    values = value.index_select(2, blocks.keys).split(blocks.key_sizes, 2)
    dropout = call.dropout.probability if call.dropout else 0.0
    outputs = []
    for block in zip(queries, keys, values, strict=True):
        seen = None
        if call.window:
            positions = torch.arange(block[1].shape[2], device=query.device)
            seen = positions > positions[-block[0].shape[2] :, None] - call.window
        outputs.append(
            nn.functional.scaled_dot_product_attention(*block, seen, dropout, scale=call.scale, enable_gqa=True)
        )
    causal = kernel(query, key, value, call)
    return causal.index_copy(1, blocks.queries, torch.cat(outputs, 2).transpose(1, 2).to(causal.dtype))


@contextmanager
def _in_eval_mode(towers: list[nn.Module]) -> Iterator[None]:
    training = [module for tower in towers for module in tower.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _grids(encoded: list[Encoded]) -> list[Tensor]:
    return [each.grid for each in encoded if each.grid is not None]


def _each(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return [_each(change, item) for item in value]


def _concatenated(values: list[Any]) -> Any:
    """Each value is a tensor, a list with a tensor for each image, or such a list for each of some layers."""
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if values[0] and isinstance(values[0][0], Tensor):
        return [tensor for value in values for tensor in value]
    return [_concatenated(list(layer)) for layer in zip(*values, strict=True)]
