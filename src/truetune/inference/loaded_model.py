"""A model that is loaded to write text, with the way that it is prompted."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune import console
from truetune.config.groups.training import Precision
from truetune.core.prompting import Prompting
from truetune.data.images.processor import processor_of, use_processor_template
from truetune.data.wording import quoted
from truetune.distributed.world import choose_device
from truetune.errors import InputError
from truetune.model.capabilities import position_limit
from truetune.model.loading import load_for_inference
from truetune.model.precision import choose_precision, inference_precision
from truetune.model.spec import ModelSpec
from truetune.model.vision import ImageUse, Vision
from truetune.model.wrappers import without_peft
from truetune.notices import notice


class LoadedModel:
    """What `Chat` and `serve` share."""

    def __init__(self, spec: ModelSpec, device: str | None, precision: Precision | None) -> None:
        if not spec.head.predicts_tokens:
            raise InputError(f"{spec.name} is a reward model, which gives scores and not text. Use truetune eval.")
        self._spec = spec
        chosen = choose_device(device)
        with console.quiet_libraries():
            self.tokenizer = spec.tokenizer
            self.model: PreTrainedModel = load_for_inference(spec, str(chosen), _precision(precision, chosen, spec))
        use_processor_template(self.tokenizer)
        self.vocabulary: int = self.model.config.get_text_config(decoder=True).vocab_size
        self.context_length = position_limit(self.model.config)
        self.stop_token_ids = list(spec.prompting.stop_token_ids)
        self.has_template = spec.is_chat
        self.system_prompt = spec.prompting.system_prompt if self.has_template else None
        if self.system_prompt:
            text = f"A chat with no system message gets the run's system_prompt: {quoted(self.system_prompt)}"
            notice("inherited", text)
        spec.say_prompt_formats(remedy="Write your messages in that form.")

    @property
    def prompting(self) -> Prompting:
        return self._spec.prompted(system_prompt=self.system_prompt, is_chat=self.has_template).prompting


def vision_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vision | None:
    """Return the image encoder of a model that no scorer holds, if it takes images."""
    processor = processor_of(tokenizer)
    if processor is None:
        return None
    base = without_peft(model)
    return Vision(base, ImageUse(processor, required=True), base.device)


def _precision(asked: Precision | None, device: torch.device, spec: ModelSpec) -> Precision:
    if asked:
        return choose_precision(asked, device)
    return inference_precision(device, spec.precision)
