"""The settings that reading and tokenizing depend on, with their defaults filled in."""

from dataclasses import dataclass, field
from typing import Any

from truetune.config import Settings
from truetune.config.resolved import resolve


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    dataset_config: str = ""
    dataset_split: str = ""
    dataset_revision: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    prompt_format: str = ""
    system_prompt: str = ""
    objective: str = ""  # empty until the rows have chosen it
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_length: int = 2048
    max_samples: int = 0
    min_length: int = 0
    takes_images: bool = True  # the model
    deduplicate: bool
    drop_system_message: bool
    streaming: bool
    stream_buffer: int
    too_long: str
    train_on: str
    bad_rows: str
    document_attention: bool
    eval_fraction: float
    shuffle: bool
    seed: int

    @classmethod
    def of(cls, settings: Settings, *, takes_images: bool = True, **given: Any) -> "DataConfig":
        streaming = settings.streaming and settings.trains
        return resolve(cls, settings, streaming=streaming, takes_images=takes_images, **given)

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.shuffle else None
