"""The model card, README.md. It is published with the model, so it holds no data and names no local path."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from truetune import files
from truetune.config import FIELDS, RunConfig
from truetune.config.values import kind
from truetune.model.saved_spec import SPEC_FILE, Quantization, SavedSpec
from truetune.objectives import Objective, objective_class
from truetune.reporting.metrics import final_metrics, format_value
from truetune.reporting.verdict import verdict_lines
from truetune.runs.folder import RunFolder, best_metric_of
from truetune.runs.models.saved import saved_spec_in
from truetune.runs.verdicts import verdict_of
from truetune.version import __version__

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|md|parquet|arrow|bin|idx|gz|zst|model)$", re.IGNORECASE)
_IN_FOLDER = "Run this in the folder that holds the model's files."


@dataclass(frozen=True)
class _Published:
    """The model that a card describes."""

    name: str  # what `from_pretrained` is given
    base: str  # the model that the run started from, or the Hub model under the adapter that it started from
    spec: SavedSpec
    objective: type[Objective]
    has_config: bool  # transformers' or peft's
    is_adapter: bool
    is_chat: bool
    gguf_file: str | None
    is_compressed: bool


def write_card(folder: RunFolder) -> None:
    """Write a run's card into its folder."""
    files.write_text(folder.path / "README.md", card_text(folder, folder.path))


def card_text(
    folder: RunFolder,
    model_folder: Path,
    hub_model_id: str | None = None,
    step: int | None = None,
    figures: Mapping[str, str] | None = None,
) -> str:
    """Return the card of the model in `model_folder`, which is the run's own folder or an export of it.

    `step` is that of the checkpoint or the earlier result that was exported. `figures` are what the export
    has measured of its files, by their labels.
    """
    config = folder.config()
    repository = hub_model_id or config.output.hub_model_id
    spec = saved_spec_in(model_folder if (model_folder / SPEC_FILE).is_file() else folder.path)
    gguf_file = min((path.name for path in model_folder.glob("*.gguf")), default=None)
    model = _Published(
        name=repository or ".",
        base=_base(folder, config),
        spec=spec,
        objective=objective_class(config.objective.objective),
        has_config=model_folder == folder.path or RunFolder(model_folder).has_result(),
        is_adapter=(model_folder / "adapter_config.json").is_file(),
        is_chat=spec.is_chat and (gguf_file is not None or _has_template(model_folder)),
        gguf_file=gguf_file,
        is_compressed=_is_compressed(model_folder),
    )
    header = yaml.safe_dump(_metadata(config, model), sort_keys=False, allow_unicode=True)
    sections = [
        f"---\n{header}---",
        f"# {_inline_code(repository or folder.path.resolve().name)}",
        _origin(config, model),
        *(_verdict(folder) if step is None else ()),
        *_figures(figures or {}),
        *_use(model),
        *_prompting(model),
        "## Training",
        _table("setting", _settings(config)),
        "Other numbers and choices had their defaults.",
    ]
    results = _results(folder, config, step)
    if results:
        sections += ["## Results", _table("metric", dict(results))]
    return "\n\n".join(sections) + "\n"


def for_repository(card: bytes, repository: str) -> bytes:
    """Make the example of a card that was written for a folder load the model from a repository."""
    local = b"\nname = '.'\n"
    if local not in card:
        return card
    return card.replace(local, f"\nname = {repository!r}\n".encode()).replace(f"{_IN_FOLDER}\n\n".encode(), b"")


def is_local(name: str) -> bool:
    """Return whether this is a path on this machine, and not a Hub id."""
    if not name:
        return False
    return not _HUB_ID.fullmatch(name) or bool(_FILE_ENDING.search(name)) or Path(name).exists()


def public_name(name: str) -> str:
    """Return a Hub id as it is, and of a path the last part only."""
    return Path(name).name if is_local(name) else name


def _settings(config: RunConfig) -> dict[str, object]:
    """Return the settings that shaped the result: those that were given or worked out, and are fixed for a run."""
    shown = {}
    for name in config.changed(*FIELDS):
        value = config.value(name)
        is_public = isinstance(value, int | float) or kind(name) is Literal  # any other can hold a path or a text
        is_off = value is False and FIELDS[name].default is None
        if is_public and not FIELDS[name].metadata["free"] and not is_off:
            shown[name] = value
    return shown


def _results(folder: RunFolder, config: RunConfig, step: int | None) -> dict[str, float]:
    if step is None:
        return final_metrics(folder.result_metrics(), best_metric_of(config))
    until_then = [line for line in folder.metrics() if line["step"] <= step]
    return final_metrics([line for line in until_then if "loss" in line or line["step"] == step])


def _base(folder: RunFolder, config: RunConfig) -> str:
    name = config.model.name
    adapters_base = _stored(folder.path / "adapter_config.json", "base_model_name_or_path")
    if is_local(name) and adapters_base and not is_local(str(adapters_base)):
        return str(adapters_base)
    return name


def _has_template(model_folder: Path) -> bool:
    """A tokenizer that a run left unchanged keeps its template where it was, which is often in its config."""
    if (model_folder / "chat_template.jinja").is_file():
        return True
    return bool(_stored(model_folder / "tokenizer_config.json", "chat_template"))


def _is_compressed(model_folder: Path) -> bool:
    return _stored(model_folder / "config.json", "quantization_config", "quant_method") == "compressed-tensors"


def _stored(file: Path, *keys: str) -> object:
    """Return the value under these nested keys of a JSON file, or None. A damaged file is reported when it loads."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        value = json.loads(file.read_bytes())
        for key in keys:
            value = value[key]
        return value
    return None


def _verdict(folder: RunFolder) -> list[str]:
    verdict = verdict_of(folder)
    if verdict is None:
        return []
    headline, *findings = map(_as_text, verdict_lines(verdict))
    return ["## Verdict", f"**{headline}**", "\n".join(f"- {finding}" for finding in findings)]


def _figures(figures: Mapping[str, str]) -> list[str]:
    if not figures:
        return []
    lines = "\n".join(f"- {label}: {_as_text(text)}" for label, text in figures.items())
    return [
        "## These files",
        "They were read back after the export, and scored beside the model as it was trained.",
        lines,
    ]


def _metadata(config: RunConfig, model: _Published) -> dict[str, object]:
    library = "peft" if model.is_adapter else "transformers"
    tags = ["truetune"]
    if config.objective.objective:
        tags.append(config.objective.objective)
    if config.adapter.lora_r:
        tags.append("lora")
    if model.is_compressed:
        tags.append("compressed-tensors")
    metadata: dict[str, object] = {
        "library_name": "gguf" if model.gguf_file else library,
        "pipeline_tag": "text-classification" if model.objective.classifier else "text-generation",
        "tags": tags,
    }
    if model.base and not config.model.from_scratch and not is_local(model.base):
        metadata["base_model"] = model.base
    # The first part of a Megatron prefix such as data/corpus is a folder, though the whole names no file.
    paths = [source.path for source in config.data.data if not Path(source.path.partition("/")[0]).exists()]
    datasets = [path for path in paths if path and not is_local(path)]
    if datasets:
        metadata["datasets"] = datasets
    return metadata


def _origin(config: RunConfig, model: _Published) -> str:
    if is_local(model.base):
        base = "a local model"
    else:
        base = _inline_code(model.base)
    if config.model.from_scratch:
        what = f"A language model with the architecture of {base}, trained from scratch"
    elif model.is_adapter:
        what = f"A LoRA adapter for {base}, trained"
    else:
        what = f"A version of {base}, trained further"
    method = model.objective.title or model.objective.name.upper()
    if method:
        what += f" by {method}"
    text = f"{what} with truetune {__version__}."
    if model.base != config.model.name:
        text += " It goes on from the adapter of an earlier run, which this card does not describe."
    return text


def _prompting(model: _Published) -> list[str]:
    """Return the paragraphs on what the saved template adds to a chat, and on what the user must add."""
    paragraphs = []
    if model.is_chat and model.spec.system_prompt:
        paragraphs.append("It was trained with this system prompt. Its template adds it to a chat that has none.")
        paragraphs.append(_code_block("text", model.spec.system_prompt))
    if model.is_chat and model.spec.template_variables:
        paragraphs.append("Its template's variables default to the values that it was trained with.")
        paragraphs.append(_code_block("json", json.dumps(model.spec.template_variables, ensure_ascii=False)))
    if model.spec.prompt_formats:
        paragraphs.append("Its prompts had this form, with a row's columns in the braces. Write yours the same way.")
        paragraphs += [_code_block("text", form) for form in model.spec.prompt_formats]
    return paragraphs


def _use(model: _Published) -> list[str]:
    """Return an example that works as it is pasted, with what it needs. Another format's files get none."""
    if model.gguf_file:
        return ["## Use", _IN_FOLDER, _code_block("sh", _gguf_example(model))]
    if not model.has_config:
        return []
    paragraphs = [_IN_FOLDER] if model.name == "." else []
    if model.spec.qat:
        paragraphs.append(
            f"It was trained under the rounding of {model.spec.qat}, and these files hold its weights before that "
            "rounding. truetune applies it, and other programs do not. For them, export the model."
        )
        paragraphs.append(_code_block("sh", f"truetune export {shlex.quote(model.name)} --to exported"))
    if model.is_compressed:
        paragraphs.append("transformers needs the package `compressed-tensors` for it. `vllm serve` takes it as it is.")
    if model.objective.classifier:
        lines = _scoring_example(model)
    else:
        lines = _generating_example(model)
    return ["## Use", *paragraphs, _code_block("python", "\n".join(lines))]


def _question(model: _Published) -> str:
    """Return a prompt of the form that the model was trained on. No row is quoted."""
    if model.spec.prompt_formats:
        return re.sub(r"\{\w+\}", "Hello", model.spec.prompt_formats[0])
    return "Hello" if model.is_chat else "Once upon a time"


def _gguf_example(model: _Published) -> str:
    if model.gguf_file and model.gguf_file.startswith("adapter"):
        command = f"llama-server -m base.gguf --lora {model.gguf_file}"
        if model.is_chat:  # the base's file has the base's template, without the run's system prompt
            command += " --chat-template-file chat_template.jinja"
        return f"{command}  # base.gguf is the model that it adapts"
    program = "llama-completion -no-cnv"
    if model.is_chat:
        program = "llama-cli --single-turn"
    return (
        f"{program} -m {model.gguf_file} --temp 0 -n 64 -p {shlex.quote(_question(model))}\n"
        f"ollama create my-model -f Modelfile && ollama run my-model {shlex.quote(_question(model))}"
    )


def _generating_example(model: _Published) -> list[str]:
    chat = repr([{"role": "user", "content": _question(model)}])
    if model.spec.qat:
        return [
            "import truetune",
            "",
            f"name = {model.name!r}",
            f"print(truetune.Chat(name).answer({chat}, max_new_tokens=64))",
        ]
    prompt = chat if model.is_chat else repr(_question(model))
    answer = f'print(generate({prompt}, max_new_tokens=64, do_sample=False)[0]["generated_text"])'
    if not model.is_adapter:
        return [
            "from transformers import pipeline",
            "",
            f"name = {model.name!r}",
            'generate = pipeline("text-generation", name)',
            answer,
        ]
    return [
        "from peft import AutoPeftModelForCausalLM",  # it grows the base to the adapter's vocabulary
        _transformers_import(model, "GenerationConfig", "pipeline"),
        "",
        f"name = {model.name!r}",
        *_loading(model, "AutoPeftModelForCausalLM"),
        "model.generation_config = GenerationConfig.from_pretrained(name)  # the stop tokens",
        'generate = pipeline("text-generation", model, tokenizer=name)',
        answer,
    ]


def _scoring_example(model: _Published) -> list[str]:
    if model.is_adapter:
        loader = "AutoPeftModelForSequenceClassification"
        imports = [f"from peft import {loader}", _transformers_import(model, "AutoTokenizer")]
        loading = _loading(model, loader, "num_labels=1", "pad_token_id=tokenizer.pad_token_id")  # it has no config
    else:
        imports = ["from transformers import AutoModelForSequenceClassification, AutoTokenizer"]
        loading = ["model = AutoModelForSequenceClassification.from_pretrained(name)"]
    return [
        *imports,
        "",
        f"name = {model.name!r}",
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        *loading,
        'chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]',
        'print(model(**tokenizer.apply_chat_template(chat, return_tensors="pt").to(model.device)).logits.item())',
    ]


def _transformers_import(model: _Published, *names: str) -> str:
    if model.spec.quantization:
        names = (*names, "BitsAndBytesConfig")
    return f"from transformers import {', '.join(sorted(names))}"


def _loading(model: _Published, loader: str, *arguments: str) -> list[str]:
    """Return the lines that load an adapter on its base as it was in training: rounded, and with changed config."""
    lines = []
    if model.spec.quantization:
        lines.append(f"quantization = {_quantization_config(model.spec.quantization)}  # as in training")
        arguments = (*arguments, "quantization_config=quantization")
    if model.spec.precision == "fp32":  # else the base loads in its stored type, which changes some answers
        arguments = (*arguments, 'dtype="float32"')
    if model.spec.config_changes:
        arguments = (*arguments, f"**{model.spec.config_changes!r}")
    return [*lines, f"model = {loader}.from_pretrained({', '.join(['name', *arguments])})"]


def _quantization_config(quantization: Quantization) -> str:
    if quantization.bits == 8:
        return "BitsAndBytesConfig(load_in_8bit=True)"
    options = f'bnb_4bit_quant_type="{quantization.kind}", bnb_4bit_use_double_quant={quantization.double}'
    return f"BitsAndBytesConfig(load_in_4bit=True, {options})"


def _table(heading: str, values: dict[str, object]) -> str:
    rows = [f"| {key} | {format_value(value)} |" for key, value in values.items()]
    return "\n".join([f"| {heading} | value |", "|---|---|", *rows])


def _as_text(text: str) -> str:
    """Keep a line, which may hold a label or a file's name, from being read as Markdown or HTML."""
    return re.sub(r"([\\`*<\[\]&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _inline_code(text: str) -> str:
    return "`" + re.sub(r"[`\s]+", " ", text) + "`"


def _code_block(language: str, text: str) -> str:
    """Fence text with more backticks than it holds in a row, so that nothing in it is read as Markdown."""
    longest = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"
