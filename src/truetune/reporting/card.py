"""The model card, README.md. It is published with the model, so it holds no data and names no local path."""

import re
from pathlib import Path
from typing import Any

import yaml

from truetune import __version__, files
from truetune.config import Settings
from truetune.objectives import OBJECTIVES
from truetune.reporting.metrics import final_metrics, format_value
from truetune.runs.folder import RunFolder, best_metric_of

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|md|parquet|arrow|bin|idx|gz|zst|model)$", re.IGNORECASE)
_SHOWN = (
    *("objective", "beta", "lora_r", "lora_alpha", "use_dora", "use_rslora", "load_in_4bit", "load_in_8bit"),
    *("max_length", "batch_size", "learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay"),
    *("num_generations", "max_completion_length", "temperature", "precision", "seed"),
)


def write_card(folder: RunFolder) -> None:
    files.write_text(folder.path / "README.md", card_text(folder, folder.path))


def card_text(folder: RunFolder, model_folder: Path, hub_model_id: str | None = None) -> str:
    """The card of the model in `model_folder`, which is the run's own folder or an export of it."""
    settings = folder.settings()
    name = hub_model_id or settings.hub_model_id
    adapter = (model_folder / "adapter_config.json").is_file()
    gguf = next((path.name for path in sorted(model_folder.glob("*.gguf"))), None)
    header = yaml.safe_dump(_metadata(settings, adapter, gguf is not None), sort_keys=False, allow_unicode=True)
    chosen = [(key, value) for key in _SHOWN if (value := getattr(settings, key)) is not None and value is not False]
    usage = _usage(name, adapter, (model_folder / "chat_template.jinja").is_file())
    sections = [
        f"---\n{header}---",
        f"# {_code(name or folder.path.resolve().name)}",
        _origin(settings, adapter),
        "## Use",
        _gguf_usage(gguf) if gguf else _scoring_usage(name, adapter) if _scores(settings) else usage,
        "## Training",
        _table("setting", chosen),
    ]
    if results := final_metrics(folder.result_metrics(), best_metric_of(folder.config())):
        sections += ["## Results", _table("metric", list(results.items()))]
    return "\n\n".join(sections) + "\n"


def is_local(name: str) -> bool:
    """Whether this is a path on this machine rather than a Hub id."""
    return bool(name) and (not _HUB_ID.fullmatch(name) or bool(_FILE_ENDING.search(name)) or Path(name).exists())


def public_name(name: str) -> str:
    """A Hub id as it is; of a path, the last part only."""
    return Path(name).name if is_local(name) else name


def _scores(settings: Settings) -> bool:
    return OBJECTIVES[settings.objective or "sft"].classifier


def _metadata(settings: Settings, adapter: bool, gguf: bool) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "gguf" if gguf else "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if _scores(settings) else "text-generation",
        "tags": ["truetune", *filter(None, [settings.objective, settings.lora_r and "lora"])],
    }
    if settings.model and not settings.from_scratch and not is_local(settings.model):
        metadata["base_model"] = settings.model
    # The first part of a Megatron prefix such as data/corpus is a folder, though the whole names no file.
    paths = [source.path for source in settings.data if not Path(source.path.partition("/")[0]).exists()]
    if datasets := [path for path in paths if not is_local(path)]:
        metadata["datasets"] = datasets
    return metadata


def _origin(settings: Settings, adapter: bool) -> str:
    name = settings.objective or "sft"
    objective = OBJECTIVES[name].title or name.upper()
    base = "a local model" if is_local(settings.model or "") else _code(str(settings.model))
    if settings.from_scratch:
        what = f"A language model with the architecture of {base}, trained from scratch"
    else:
        what = f"A LoRA adapter for {base}, trained" if adapter else f"A version of {base}, trained further"
    return f"{what} by {objective} with truetune {__version__}."


def _usage(name: str | None, adapter: bool, chat: bool) -> str:
    prompt = '[{"role": "user", "content": "Hello"}]' if chat else '"Once upon a time"'
    lines = ["from transformers import pipeline", "", f'generate = pipeline("text-generation", {name or "."!r})']
    if adapter:  # unlike transformers, this class grows the base model to the adapter's vocabulary
        lines = [
            "from peft import AutoPeftModelForCausalLM",
            "from transformers import GenerationConfig, pipeline",
            "",
            f"name = {name or '.'!r}",
            "model = AutoPeftModelForCausalLM.from_pretrained(name)",
            "model.generation_config = GenerationConfig.from_pretrained(name)  # the stop tokens",
            'generate = pipeline("text-generation", model, tokenizer=name)',
        ]
    return "\n".join(["```python", *lines, f'print(generate({prompt}, max_new_tokens=64)[0]["generated_text"])', "```"])


def _scoring_usage(name: str | None, adapter: bool) -> str:
    loader = f"Auto{'Peft' * adapter}ModelForSequenceClassification"
    options = ", num_labels=1, pad_token_id=tokenizer.pad_token_id" * adapter  # an adapter's folder has no config
    lines = [
        *[f"from peft import {loader}"] * adapter,
        f"from transformers import {'' if adapter else f'{loader}, '}AutoTokenizer",
        "",
        f"name = {name or '.'!r}",
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = {loader}.from_pretrained(name{options})",
        'chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]',
        'print(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())',
    ]
    return "\n".join(["```python", *lines, "```"])


def _gguf_usage(file: str) -> str:
    return f"```sh\nllama-cli -m {file}\nollama create my-model -f Modelfile && ollama run my-model\n```"


def _table(heading: str, rows: list[tuple[str, Any]]) -> str:
    lines = [f"| {key} | {format_value(value)} |" for key, value in rows]
    return "\n".join([f"| {heading} | value |", "|---|---|", *lines])


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"
