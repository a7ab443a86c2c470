"""Settings for the data."""

from dataclasses import dataclass
from typing import Any, Literal

from truetune.config.groups.part import Part
from truetune.config.sources import Source
from truetune.core.fields import NonNegativeFloat, PositiveInt, setting


@dataclass(frozen=True, kw_only=True)
class DataSettings(Part):
    """Data"""

    data: tuple[Source, ...] = setting(
        (),
        "File, folder, glob, Hub dataset, `save_to_disk` folder or Megatron prefix; or a list of them.",
        aliases=("dataset", "dataset_name", "train_file", "data_path"),
    )
    eval_data: tuple[Source, ...] = setting((), "Data to evaluate on.", aliases=("eval_dataset", "validation_file"))
    eval_fraction: NonNegativeFloat = setting(
        0.0, "Share of `data` held out for evaluation; above 1, a number of examples.", aliases=("val_set_size",)
    )
    split: tuple[NonNegativeFloat, ...] = setting(
        (), "Train, validation and test shares of Megatron files, as in `969,30,1`."
    )
    dataset_config: str | None = setting(None, "Config of a Hub dataset.", aliases=("dataset_config_name",))
    dataset_split: str | None = setting(
        None, "Split of a Hub dataset or `save_to_disk` folder, or a slice: `train[:10%]`.", shown="train"
    )
    dataset_revision: str | None = setting(None, "Branch, tag or commit of a Hub dataset.")
    max_samples: PositiveInt | None = setting(None, "Read only the first so many rows of each source of `data`.")
    streaming: bool = setting(False, "Read and tokenize `data` as the run goes, with no download. Needs `max_steps`.")
    stream_buffer: PositiveInt = setting(10_000, "Rows of a stream that are shuffled together.")
    columns: dict[str, str] | None = setting(None, "Which column plays each part, as in `prompt=q,completion=a`.")
    prompt_format: str | None = setting(None, "Makes the prompt from columns, as in `{context} Question: {question}`.")
    system_prompt: str | None = setting(
        None, "The system message of each chat that has none. An empty one gives none.", shown="as `model` was trained"
    )
    drop_system_message: bool = setting(False, "Leave out each chat's own system message.")
    chat_template: str | None = setting(
        None, "A Jinja file, `chatml`, `plain` or `raw`.", shown="the model's", path="read"
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, "The template's variables, as in `enable_thinking=true`."
    )
    template_date: str | None = setting(None, "The date that a chat template prints.", shown="the run's first day")
    train_on: Literal["answers", "last", "all", "completions"] = setting(
        "answers",
        "All answers, the last answer, or every token. `completions` is `all` for `messages` rows only, as in TRL.",
    )
    processor_kwargs: dict[str, Any] | None = setting(
        None, "Settings of the model's image processor, as in `max_pixels=200704`."
    )
    max_length: PositiveInt | None = setting(
        None,
        "Longest sequence, in tokens.",
        shown="2048 or the model's limit",
        aliases=("max_seq_length", "seq_length", "block_size", "cutoff_len", "sequence_len"),
    )
    too_long: Literal["truncate", "drop", "error"] = setting("truncate", "What happens to a longer row.")
    min_length: PositiveInt | None = setting(None, "Drop rows of fewer tokens.", aliases=("min_sample_len",))
    deduplicate: bool = setting(
        False, "Drop rows of `data` that repeat an earlier one's tokens.", aliases=("dataset_exact_deduplication",)
    )
    bad_rows: Literal["error", "skip"] = setting("error", "Stop at a malformed row, or skip and list it.")
    document_attention: bool = setting(True, "In pre-training, a token attends within its own document only.")
    output_prefix: str | None = setting(
        None, "Where `truetune tokenize` writes its .bin and .idx.", free=True, path="written"
    )

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.data

    @property
    def holds_rows_out(self) -> bool:
        """Whether the settings give rows to evaluate on, apart from those that are trained on."""
        return bool(self.eval_data or self.eval_fraction or any(self.split[1:2]))
