"""What images add to a run's memory."""

from dataclasses import dataclass

from truetune.config import Settings
from truetune.model.capabilities import tower_modules
from truetune.model.loading import skeleton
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
    a_step: float  # images
    count: int

    def parts(self, settings: Settings, kind: str, ranks: int, tokens: int, hidden: int) -> dict[str, float]:
        """`tokens` are those of a pass. A frozen tower holds one layer of one image; one that trains, all of both."""
        element, share = 4 if settings.precision == "fp32" else 2, max(self.a_step / ranks, 1)
        held = 1.0
        if settings.trains and not settings.freeze_vision_tower:
            kept = self.layers * (0.1 if settings.gradient_checkpointing else 1) + 1
            held = kept * min(share, max(tokens / self.tokens, 1))
        parts = {"vision tower's activations": held * self.patches * self.width * element + self.pixel_bytes}
        if settings.fsdp:
            trains = settings.trains and not (settings.lora_r or settings.freeze_vision_tower)
            size = (element if settings.lora_r else 4) + _OPTIMIZER_AND_GRADIENT * trains
            parts["vision tower, unsharded"] = self.parameters * size * (1 - 1 / ranks)
        if kind == "cpu":  # otherwise these are not on the device
            features = min(CACHE_BYTES, self.count * self.tokens * hidden * element) * settings.freeze_vision_tower
            parts["images and their features"] = share * self.pixel_bytes + features
        return parts


def measure_images(setup: RunSetup) -> ImageSizes | None:
    train, use = setup.data.train, setup.spec.images
    if use is None:
        return None
    trees = [train[at] for at in range(0, len(train), -(-len(train) // _SAMPLED) or 1)]
    if not (spans := [span for tree in trees for path in tree.paths for span in path.images]):
        return None
    largest, tower = max(spans, key=lambda span: span.end - span.start), setup.spec.config.vision_config
    pixels, hidden = use.processor.pixels(largest.image), getattr(tower, "embed_dim", None) or tower.hidden_size
    patch = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
    modules = tower_modules(skeleton(setup.spec)).values()
    an_example = sum(len(tree.images) for tree in trees) / len(trees)
    return ImageSizes(
        parameters=sum(weight.numel() for module in modules for weight in module.parameters()),
        layers=getattr(tower, "depth", None) or tower.num_hidden_layers,
        width=10 * hidden + 3 * getattr(tower, "intermediate_size", 4 * hidden),
        patches=pixels["pixel_values"].numel() // patch,
        pixel_bytes=sum(value.nbytes for value in pixels.values()),
        tokens=largest.end - largest.start,
        a_step=an_example * setup.plan.batch_size,
        count=round(an_example * len(train)),
    )
