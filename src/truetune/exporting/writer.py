"""What an export format is, and what it does. Merging, measuring, the card and the folder are the same for all.

The command's help and the page list the formats, so a format imports torch only when it writes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from truetune.exporting.merge import Merged
    from truetune.model.spec import ModelSpec

Prompter = Callable[[list[dict[str, str]]], list[int]]  # from messages to the tokens that ask for an answer


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The arguments of `truetune.export` that decide what the files hold. None leaves one open."""

    dtype: str | None = None
    quantize: str | None = None
    dequantize: bool | None = None
    calibration_data: str | Path | None = None
    calibration_tokens: int | None = None
    device: str | None = None
    converter: str | Path | None = None
    llama_cpp: str | Path | None = None


class Writer(ABC):
    """Writes one model in one format. Making one refuses a model that the format cannot hold, and reads no weights."""

    merges = True  # False where the files hold the adapter alone: then no other merge or rounding is tried

    def __init__(self, spec: ModelSpec, options: ExportOptions) -> None:
        self.spec = spec
        self.options = options

    @abstractmethod
    def write(self, merged: Merged, folder: Path) -> PreTrainedModel:
        """Fill an empty folder, and return the model as it is read back from those files. The export is scored on it.

        For a type of 16 bits this may be called a second time, with the weights rounded in another way.
        """

    def type_name(self, merged: Merged) -> str:
        """Name the number type or the scheme that the weights are written in."""
        return self.options.dtype or merged.default_dtype()

    def details(self) -> str:
        """Say how the weights were rounded, in a few words that name no path. They are printed after the type."""
        return ""

    def prompter(self, folder: Path) -> Prompter | None:
        """Return how a program that has only the written files turns a chat into tokens. None if it cannot."""
        from transformers import AutoTokenizer

        if not (folder / "tokenizer_config.json").is_file():
            return None
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.spec.trust_remote_code)
        return lambda chat: list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def remedy(self) -> str:
        """Say what to do where the rounding has lost much of the run's gain."""
        return "A wider `dtype` stays closer to the trained model."


class Offer(NamedTuple):
    """A format with some of its options, as the page lists it."""

    label: str
    dtype: str | None = None
    quantize: str | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    """A kind of file that a model can be exported as.

    Attributes:
        name: The value of `format`.
        summary: What the files are, in a few words for the command's help.
        writer: Makes its `Writer`. That class itself will do.
        extra: The package that the writer needs and the extra that installs it, if it needs one.
        dtypes: The values of `dtype`.
        default_dtype: None leaves the choice to the writer.
        spellings: Other names for those values.
        takes: The options that it reads, beside `dtype` and `dequantize`.
        offers: The choices that the page lists for it. By default there is one, under its summary.
        needs_adapter: Whether it holds an adapter alone, so that the page does not offer it for a whole model.
    """

    name: str
    summary: str
    writer: Callable[[ModelSpec, ExportOptions], Writer]
    extra: tuple[str, str] | None = None
    dtypes: tuple[str, ...]
    default_dtype: str | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)
    takes: tuple[str, ...] = ()
    offers: tuple[Offer, ...] = ()
    needs_adapter: bool = False

    def with_dtype(self, options: ExportOptions) -> ExportOptions:
        """Return the options with `dtype` in this format's spelling, or refuse one that it lacks."""
        if options.dtype is None:
            return replace(options, dtype=self.default_dtype)
        spelled = str(options.dtype).lower()
        name = self.spellings.get(spelled, spelled)
        if name not in self.dtypes:
            text = f"With format {self.name}, dtype must be one of {', '.join(self.dtypes)}; got {options.dtype!r}."
            raise InputError(text, settings=["dtype"])
        return replace(options, dtype=name)
