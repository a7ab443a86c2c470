"""What a format does for an export. Merging, measuring, the card and the folder are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedModel

from truetune.exporting.merge import Merged
from truetune.exporting.options import ExportOptions
from truetune.model.spec import ModelSpec

Prompter = Callable[[list[dict[str, str]]], list[int]]  # from messages to the tokens that ask for an answer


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

    def prompter(self, folder: Path) -> Prompter:
        """Return how a program that has only the written files turns a chat into tokens."""
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.spec.trust_remote_code)
        return lambda chat: list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def remedy(self) -> str:
        """Say what to do where the rounding has lost much of the run's gain."""
        return "A wider `dtype` stays closer to the trained model."
