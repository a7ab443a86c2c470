"""Settings for the model and its adapter."""

from dataclasses import dataclass
from typing import Any, Literal

from truetune.config.groups.part import Part
from truetune.core.fields import Fraction, PositiveFloat, PositiveInt, setting
from truetune.core.schemes import SchemeName


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Part):
    """Model"""

    model: str | None = setting(
        None, "Hub id, folder or earlier run.", aliases=("model_name_or_path", "model_id", "base_model"), path="read"
    )
    model_revision: str | None = setting(None, "Branch, tag or commit of a Hub model.")
    tokenizer: str | None = setting(
        None,
        "Hub id, folder, vocab.json beside merges.txt, or a SentencePiece model.",
        shown="the model's",
        aliases=("tokenizer_name",),
        path="read",
    )
    new_tokens: tuple[str, ...] = setting((), "Tokens to add to the vocabulary. Their rows are trained and saved.")
    special_tokens: dict[Literal["bos_token", "eos_token", "unk_token"], str] | None = setting(
        None, "Other tokens for these roles, as in `eos_token=</s>`. Each is in the vocabulary, or in `new_tokens`."
    )
    trust_remote_code: bool = setting(
        False, "Run code that comes with the model, or that a run's folder names.", free=True
    )
    from_scratch: bool = setting(False, "New weights for `model`: a Hub id, a config file, `gpt2` or `llama`.")
    num_hidden_layers: PositiveInt | None = setting(
        None, "Layers of a new model. A checkpoint must have the sizes that are given."
    )
    hidden_size: PositiveInt | None = setting(None, "Width of a new model.")
    intermediate_size: PositiveInt | None = setting(None, "MLP width of a new model.")
    num_attention_heads: PositiveInt | None = setting(None, "Attention heads of a new model.")
    model_config: dict[str, Any] | None = setting(None, "Values to set in the model's config.")
    qat: Literal[SchemeName, "off"] | None = setting(
        None,
        "Train under the rounding of this `--quantize` scheme. A calibrated export can keep more.",
        shown="as `model` was trained",
    )

    def qat_over(self, saved: SchemeName | None) -> SchemeName | None:
        """Return the scheme to compute under, given the one that the model was trained under."""
        if self.qat == "off":
            return None
        return self.qat or saved

    @property
    def name(self) -> str:
        """`model`, which must be set."""
        self.need("model")
        return str(self.model)


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Part):
    """Adapters and quantisation"""

    lora_r: PositiveInt | None = setting(
        None, "LoRA rank. Without it, all weights are trained.", aliases=("lora_rank",)
    )
    lora_alpha: PositiveFloat | None = setting(None, "LoRA's scale is `lora_alpha / lora_r`.", shown="2 x lora_r")
    lora_dropout: Fraction = setting(0.0, "Dropout on the adapter's input. Off for preference objectives.")
    lora_target_modules: tuple[str, ...] = setting(
        (), "Modules that get an adapter: names, regular expressions, or `peft-default`.", shown="all linear layers"
    )
    modules_to_save: tuple[str, ...] = setting(
        (), "Modules trained whole beside the adapter.", aliases=("lora_modules_to_save",)
    )
    trainable_layers: int = setting(0, "Without LoRA, train only the last so many layers; if negative, the first.")
    spread_trainable_layers: bool = setting(False, "`trainable_layers` are evenly spaced, as LLaMA Pro's new ones.")
    trainable_parameters: tuple[str, ...] = setting(
        (), "Without LoRA, train only the weights whose names hold one of these regular expressions."
    )
    freeze_vision_tower: bool = setting(True, "Leave the vision tower and its projector as they are.")
    use_dora: bool = setting(False, "DoRA: learn each weight's length apart from its direction.")
    use_rslora: bool = setting(False, "rsLoRA: scale by `lora_alpha / sqrt(lora_r)`.")
    loraplus_lr_ratio: PositiveFloat = setting(1.0, "LoRA+: the B matrices' learning rate over `learning_rate`.")
    load_in_4bit: bool | None = setting(
        None, "QLoRA: keep the frozen weights in 4 bits.", shown="as `model` was trained"
    )
    load_in_8bit: bool | None = setting(None, "Keep the frozen weights in 8 bits.", shown="as `model` was trained")
    quantize_experts: bool | None = setting(None, "Quantise a mixture's stacked experts too.", shown="true")
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = setting("nf4", "The 4-bit code.")
    bnb_4bit_use_double_quant: bool = setting(True, "Quantise the 4-bit scales too.")

    @property
    def quantized(self) -> bool:
        return bool(self.load_in_4bit or self.load_in_8bit)

    @property
    def freezes(self) -> bool:
        """Whether only chosen weights are trained, with no adapter."""
        return bool(self.trainable_layers or self.trainable_parameters)
