"""What images add to a run's memory."""

from dataclasses import dataclass

from truetune.config import RunConfig
from truetune.model.capabilities import tower_modules
from truetune.model.loading import skeleton
from truetune.model.precision import computed_value_bytes
from truetune.model.vision import CACHE_BYTES
from truetune.runs.setup import RunSetup

_SAMPLED = 64  # examples, of which the one with the largest image stands for the data
_OPTIMIZER_AND_GRADIENT = 12  # bytes for each weight that trains


@dataclass(frozen=True)
class ImageSizes:
    parameters: int  # of the tower and its projector
    layers: int
    width: int  # a patch's activations in one layer
    patches: int  # of the largest image
    pixel_bytes: int  # of that image
    tokens: int  # that it takes in the language model
    per_step: float  # images
    count: int  # in the data

    def parts(self, config: RunConfig, kind: str, ranks: int, tokens: int, hidden: int) -> dict[str, float]:
        """Return bytes by part, for passes of `tokens` through a language model of the width `hidden`."""
        element = computed_value_bytes(config)
        adapter = config.adapter
        trains_tower = config.trains and not adapter.freeze_vision_tower
        per_rank = max(self.per_step / ranks, 1)

        layers_held = 1.0  # a frozen tower holds one layer of one image
        if trains_tower:
            kept = self.layers * (0.1 if config.layout.gradient_checkpointing else 1)
            in_a_pass = min(per_rank, max(tokens / self.tokens, 1))
            layers_held = (kept + 1) * in_a_pass
        parts = {"vision tower's activations": layers_held * self.patches * self.width * element + self.pixel_bytes}

        if config.layout.fsdp:
            each = element if adapter.lora_r else 4
            if trains_tower and not adapter.lora_r:
                each += _OPTIMIZER_AND_GRADIENT
            parts["vision tower, unsharded"] = self.parameters * each * (1 - 1 / ranks)
        if kind == "cpu":  # otherwise these are not on the device
            parts["images and their features"] = per_rank * self.pixel_bytes
            if adapter.freeze_vision_tower:
                parts["images and their features"] += min(CACHE_BYTES, self.count * self.tokens * hidden * element)
        return parts


def measure_images(setup: RunSetup) -> ImageSizes | None:
    """Measure the vision tower and a sample of the data's images. None if there are none."""
    if setup.spec.images is None:
        return None
    examples = setup.data.train
    stride = max(-(-len(examples) // _SAMPLED), 1)
    trees = [examples[at] for at in range(0, len(examples), stride)]
    spans = [span for tree in trees for path in tree.paths for span in path.images]
    if not spans:
        return None
    largest = max(spans, key=lambda span: span.end - span.start)
    pixels = setup.spec.images.processor.pixels(largest.image)
    per_example = sum(len(tree.images) for tree in trees) / len(trees)

    tower = setup.spec.config.vision_config
    hidden = getattr(tower, "embed_dim", None) or tower.hidden_size
    patch_values = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    modules = tower_modules(skeleton(setup.spec)).values()
    return ImageSizes(
        parameters=sum(weight.numel() for module in modules for weight in module.parameters()),
        layers=getattr(tower, "depth", None) or tower.num_hidden_layers,
        width=10 * hidden + 3 * getattr(tower, "intermediate_size", 4 * hidden),
        patches=pixels["pixel_values"].numel() // patch_values,
        pixel_bytes=sum(value.nbytes for value in pixels.values()),
        tokens=largest.end - largest.start,
        per_step=per_example * setup.plan.batch_size,
        count=round(per_example * len(examples)),
    )
