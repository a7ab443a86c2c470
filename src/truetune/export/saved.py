"""Loading a run, a model folder or a Hub model for inference."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError, TruetuneError, first_line, require
from truetune.settings import Settings, build_settings


@dataclass(frozen=True)
class SavedModel:
    """`name` is a whole model, or an adapter on `base`. `settings` are its run's, or the defaults."""

    name: str
    base: str
    is_adapter: bool
    settings: Settings
    revision: str | None = None

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        own = not self.is_adapter or _file(self.name, "tokenizer_config.json")
        with _loading(self.name):
            return AutoTokenizer.from_pretrained(self.name if own else self.base, **self._trust)

    def config(self) -> Any:
        from transformers import AutoConfig

        with _loading(self.base):
            config = AutoConfig.from_pretrained(self.base, revision=self.revision, **self._trust)
        config.update(self.settings.model_config or {} if self.is_adapter else {})
        return config

    def load(self, tokenizer: Any, dtype: Any = "auto", device: str = "cpu", as_trained: bool = False) -> Any:
        """The model, with its adapter unmerged. `as_trained` quantises the base if training did."""
        from transformers import AutoModelForCausalLM

        options = {"config": self.config(), "revision": self.revision, "dtype": dtype, "device_map": {"": device}}
        if as_trained and self.is_adapter and self.settings.quantized:
            options["quantization_config"] = _quantization(self.settings, dtype)
        with _loading(self.base):
            model = AutoModelForCausalLM.from_pretrained(self.base, **options, **self._trust)
        if self.is_adapter:
            model = self._with_adapter(model, tokenizer, device)
        _set_stop_tokens(model, tokenizer)
        return model.eval()

    def _with_adapter(self, model: Any, tokenizer: Any, device: str) -> Any:
        from peft import PeftModel
        from transformers import GenerationConfig

        with _loading(self.name):
            rows = _adapter_vocabulary(self.name) or max(len(tokenizer), model.get_input_embeddings().num_embeddings)
            if rows != model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(rows, mean_resizing=False)  # the adapter holds the new rows
            if _file(self.name, "generation_config.json"):
                model.generation_config = GenerationConfig.from_pretrained(self.name)
            return PeftModel.from_pretrained(model, self.name, torch_device=device)

    @property
    def _trust(self) -> dict[str, bool]:
        return {"trust_remote_code": self.settings.trust_remote_code}


def find_saved(name: str | Path, trust_remote_code: bool = False) -> SavedModel:
    """Look at a model's files; loads no weights. A run's own run.yaml cannot allow remote code."""
    name = str(name)
    run_file = Path(name) / "run.yaml"
    settings = build_settings(run_file) if run_file.is_file() else Settings()
    settings = replace(settings, trust_remote_code=trust_remote_code)
    if adapter_file := _file(name, "adapter_config.json"):
        with _loading(name):
            adapter = json.loads(adapter_file.read_text(encoding="utf-8"))
            base = adapter["base_model_name_or_path"]
        revision = adapter.get("revision") or settings.model_revision
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise InputError(f"The base model of {name} is not at {base}. Put it back, or correct {adapter_file}.")
        return SavedModel(name, base, True, settings, revision)
    if _file(name, "config.json"):
        return SavedModel(name, name, False, settings)
    if run_file.is_file():
        raise InputError(
            f"The run in {name} has not finished, so it has no model. Resume it: truetune train {run_file}"
        )
    if Path(name).exists():
        raise InputError(f"{name} is not a model's folder: it has neither config.json nor adapter_config.json.")
    raise InputError(f"{name} is neither a folder nor a model that can be read on the Hub. Private ones need HF_TOKEN.")


def stop_token_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def _set_stop_tokens(model: Any, tokenizer: Any) -> None:
    ids = [*stop_token_ids(model.generation_config), tokenizer.eos_token_id]
    model.generation_config.eos_token_id = list(dict.fromkeys(id for id in ids if id is not None)) or None


def _file(name: str, file: str) -> Path | None:
    if Path(name).exists():
        return Path(name) / file if (Path(name) / file).is_file() else None
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # absent, private, offline or not a Hub id: the caller says what that means
        return Path(hf_hub_download(name, file))
    return None


def _adapter_vocabulary(name: str) -> int | None:
    """The number of rows in the adapter's own copy of the embedding or head, if it has one."""
    from safetensors import safe_open

    if not (file := _file(name, "adapter_model.safetensors")):
        return None
    tables = {"embed_tokens", "wte", "lm_head", "embed_in", "embed_out", "word_embeddings"}
    with safe_open(file, "pt") as weights:
        for key in weights.keys():  # noqa: SIM118
            *_, module, last = ["", *key.replace(".base_layer", "").replace(".token_adapter", "").split(".")]
            if module in tables and last == "weight":
                return int(weights.get_slice(key).get_shape()[0])
    return None


def _quantization(settings: Settings, dtype: Any) -> Any:
    from transformers import BitsAndBytesConfig

    require("bitsandbytes", "quantize", "An adapter trained on quantised weights")
    if settings.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=None if dtype == "auto" else dtype,
    )


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except TruetuneError:
        raise
    except Exception as error:  # safetensors, tokenizers and the Hub client each have error types of their own
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} brings its own code. If you trust it, pass --trust_remote_code.") from None
        raise InputError(f"Cannot load {name}: {first_line(error)}") from None
