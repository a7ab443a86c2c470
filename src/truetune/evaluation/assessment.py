"""All that a comparison needs to know of one model, so that the two never have to be loaded together."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from truetune import files
from truetune.evaluation.general import GeneralResults
from truetune.evaluation.scores import Evaluation

FORMAT_VERSION = 1


@dataclass
class FoundCopies:
    """The held-out rows that nearly copy a training row."""

    origins: list[str]
    training_rows: int  # that were looked at
    complete: bool


@dataclass
class Assessment:
    """One model's scores on the held-out rows and on the general prompts.

    Attributes:
        name: The model, as the user knows it.
        evaluation: Its scores, with the answers that it wrote.
        general: What it made of the general prompts.
        definitions: What a metric's value depends on besides the model, such as a loss's `beta`.
        tokenizer: A digest of its vocabulary.
        data_fingerprint: Of the run's examples.
        near_copies: Of the rows that this model was trained on, where those are known.
    """

    name: str
    evaluation: Evaluation
    general: GeneralResults = field(default_factory=GeneralResults)
    definitions: dict[str, str] = field(default_factory=dict)
    tokenizer: str = ""
    data_fingerprint: str = ""
    near_copies: FoundCopies | None = None

    def write(self, file: Path) -> None:
        files.write_text(file, json.dumps({"format_version": FORMAT_VERSION} | vars(self), default=vars) + "\n")

    @classmethod
    def read(cls, file: Path) -> "Assessment | None":
        """Return None for a file that is missing, damaged or of another version: it can be measured again."""
        try:
            values = json.loads(file.read_bytes())
            if values["format_version"] != FORMAT_VERSION:
                return None
            return TypeAdapter(cls).validate_python(values)
        except (OSError, ValueError, KeyError, TypeError):
            return None
