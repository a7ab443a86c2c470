"""A model as one thing: its weights, and the way it is prompted and loaded."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tokenizers import Tokenizer
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from truetune.config.groups.training import Precision
from truetune.core.prompting import Prompting
from truetune.core.schemes import SchemeName
from truetune.data.rendering.template_defaults import TemplateDefaults, put_defaults
from truetune.data.wording import quoted
from truetune.model.capabilities import position_limit
from truetune.model.files import ModelFiles
from truetune.model.head_kinds import HeadKind, head_of
from truetune.model.saved_spec import Quantization, SavedSpec
from truetune.model.vision import ImageUse
from truetune.notices import notice


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelFiles):
    """All that a command needs to load a model and to prompt it as it was trained. It holds no weights.

    `runs.opening.open_model` makes one, `model.loading.load_model` loads it, and every result is saved with it.

    Attributes:
        config: transformers' config, with `config_changes` made and with the model's head.
        prompting: The tokenizer with its template, the system prompt, the template's variables and the stop tokens.
        tokenizer_source: The folder or Hub id of the model's own tokenizer, if it has one.
        quantization: How the base's weights are rounded as they load.
        qat: The scheme under whose rounding it computes. Its files hold the weights before that rounding.
        has_exact_inputs: Whether activations stay unrounded, though a server of its compressed files rounds them.
        config_changes: The values that were set in the base's config.
        precision: What the model was trained in, if that is known.
        prompt_formats: What made its prompts from columns in training. Other rows need not have those columns.
        from_scratch: Whether `base` gives only the architecture, and the weights are new.
        trust_remote_code: Whether the user lets code that comes with the model run. It is never saved.
        loaded: The caller's own object, which holds the weights of `base`.
        images: How the model is given images, where it is.

    Examples:
        >>> spec = open_model("runs/router")
        >>> spec.prompting.system_prompt, spec.quantization.bits
        ('Name the team that gets this ticket.', 4)
    """

    config: PretrainedConfig
    prompting: Prompting
    tokenizer_source: str | None = None
    quantization: Quantization | None = None
    qat: SchemeName | None = None
    has_exact_inputs: bool = False
    config_changes: dict[str, Any] = field(default_factory=dict)
    precision: Precision | None = None
    prompt_formats: tuple[str, ...] = ()
    from_scratch: bool = False
    trust_remote_code: bool = False
    loaded: PreTrainedModel | None = None
    images: ImageUse | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Its template has no defaults in it: those are in `prompting`."""
        return self.prompting.tokenizer

    @property
    def head(self) -> HeadKind:
        return head_of(self.config)

    @property
    def is_chat(self) -> bool:
        """Whether it answers chats. Otherwise it continues text."""
        return self.prompting.is_chat and bool(self.tokenizer.chat_template)

    @property
    def text_config(self) -> PretrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def position_limit(self) -> int | None:
        return position_limit(self.config)

    @property
    def vocabulary(self) -> int:
        """The number of rows in the loaded model's embedding."""
        if self.from_scratch:
            return len(self.tokenizer)
        return max(len(self.tokenizer), self.text_config.vocab_size)

    @property
    def is_plain_causal_lm(self) -> bool:
        """Whether `AutoModelForCausalLM` loads the whole checkpoint."""
        whole = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(self.config.model_type)
        return whole in (None, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type))

    def prompted(self, **changes: Any) -> Self:
        """Return a copy with other values in these fields of `prompting`."""
        return replace(self, prompting=replace(self.prompting, **changes))

    def say_prompt_formats(self, remedy: str) -> None:
        """Say so if the model was trained on prompts in a format. Call it where prompts are given in none."""
        if self.prompt_formats:
            formats = " or ".join(map(quoted, self.prompt_formats))
            text = f"{self.name} was trained on prompts of the form {formats}, which is not applied here."
            notice("prompt_format_unused", text, remedy=remedy)

    def saved(self, whole: bool = False) -> SavedSpec:
        """Return what model_spec.json keeps. A `whole` model's own weights and config need no changes as they load."""
        return SavedSpec(
            system_prompt=self.prompting.system_prompt,
            template_variables=dict(self.prompting.variables),
            prompt_formats=self.prompt_formats,
            stop_token_ids=self.prompting.stop_token_ids,
            is_chat=self.prompting.is_chat,
            labels=self.prompting.labels,
            precision=self.precision,
            quantization=None if whole else self.quantization,
            qat=self.qat,
            config_changes={} if whole else self.config_changes,
        )

    def tokenizer_to_save(self) -> PreTrainedTokenizerBase:
        """Return a copy of the tokenizer whose template has the system prompt and the variables as its defaults."""
        # The vocabulary is not changed in the copy, and copying it would take a large share of a small run's save.
        shared = [value for value in vars(self.tokenizer).values() if _holds_a_vocabulary(value)]
        tokenizer = copy.deepcopy(self.tokenizer, {id(value): value for value in shared})
        put_defaults(tokenizer, TemplateDefaults(self.prompting.system_prompt, self.prompting.variables))
        return tokenizer


def _holds_a_vocabulary(value: object) -> bool:
    return isinstance(value, Tokenizer) or (isinstance(value, dict | list) and len(value) > 10_000)
