"""model_spec.json: how a saved model is prompted and loaded, where the files of transformers and peft do not say.

Those files hold the rest of a `ModelSpec`: the base, the adapter, the head and the tokenizer.
Nothing here imports torch.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import TypeAdapter, ValidationError

from truetune import files
from truetune.config import AdapterSettings
from truetune.config.groups.training import Precision
from truetune.core.schemes import SchemeName
from truetune.errors import InputError, check_version, first_line

SPEC_FILE = "model_spec.json"
FORMAT_VERSION = 1
QUANTIZATION_SETTINGS = (
    "load_in_4bit",
    "load_in_8bit",
    "quantize_experts",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
)


@dataclass(frozen=True)
class Quantization:
    """How a base's frozen weights are rounded as they load.

    Attributes:
        bits: The size of a weight.
        kind: The 4-bit code.
        double: Whether the 4-bit scales are quantised too.
        experts: Whether a mixture's stacked experts are quantised too.
    """

    bits: Literal[4, 8]
    kind: Literal["nf4", "fp4"] = "nf4"
    double: bool = True
    experts: bool = True

    @classmethod
    def of(cls, settings: AdapterSettings) -> Self | None:
        """Return the quantisation that the settings ask for, if they ask for one."""
        if not settings.quantized:
            return None
        return cls(
            bits=4 if settings.load_in_4bit else 8,
            kind=settings.bnb_4bit_quant_type,
            double=settings.bnb_4bit_use_double_quant,
            experts=settings.quantize_experts is not False,
        )

    @property
    def setting(self) -> str:
        """The setting that turns it on."""
        return f"load_in_{self.bits}bit"

    def to_settings(self) -> dict[str, Any]:
        """Return the values of the settings that ask for it."""
        return {
            "load_in_4bit": self.bits == 4,
            "load_in_8bit": self.bits == 8,
            "bnb_4bit_quant_type": self.kind,
            "bnb_4bit_use_double_quant": self.double,
            "quantize_experts": self.experts,
        }


@dataclass(frozen=True, kw_only=True)
class SavedSpec:
    """What a model keeps of its training. The defaults are those of a model that comes from elsewhere.

    Attributes:
        system_prompt: The system message of a chat that has none.
        template_variables: The chat template's defaults.
        prompt_formats: What made its prompts from the columns of its rows.
        stop_token_ids: The tokens that end a turn.
        is_chat: False for a model that was last trained on plain text.
        labels: The answers that it was trained to choose among.
        precision: What it was trained in.
        quantization: How an adapter's base was rounded.
        qat: The scheme that it was trained under, where its files hold the weights before that rounding.
        config_changes: The values that were set in the config of an adapter's base.
    """

    system_prompt: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    prompt_formats: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    is_chat: bool = True
    labels: tuple[str, ...] = ()
    precision: Precision | None = None
    quantization: Quantization | None = None
    qat: SchemeName | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)


def write_spec(folder: Path, saved: SavedSpec) -> None:
    """Write model_spec.json in a model's folder."""
    values = {"format_version": FORMAT_VERSION} | asdict(saved)
    files.write_text(folder / SPEC_FILE, json.dumps(values, indent=2, ensure_ascii=False, default=str) + "\n")


def read_spec_file(file: Path) -> SavedSpec:
    """Read a model_spec.json. Raises `InputError` if it is damaged, or of a later release."""
    try:
        values = dict(json.loads(file.read_bytes()))
        check_version(str(file), values.pop("format_version", None), FORMAT_VERSION)
        return TypeAdapter(SavedSpec).validate_python(values)
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (OSError, ValueError, TypeError) as error:
        cause = first_line(error)
    raise InputError(f"{file} is damaged ({cause}). Restore it from a backup, or remove it.")
