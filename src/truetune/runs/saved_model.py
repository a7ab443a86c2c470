"""Loading a run, a model folder or a Hub model for inference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from truetune.errors import InputError, TruetuneError, first_line
from truetune.model.stop_tokens import stop_token_ids
from truetune.runs.checkpoint_model import as_model
from truetune.runs.folder import RunFolder
from truetune.runs.lineage import settings_behind
from truetune.settings import Settings

if TYPE_CHECKING:
    from truetune.model.source import ModelSource

BaseWeights = Literal["quantized", "dequantized", "original"]
_TABLE = re.compile(r"\.(embed_(tokens|in|out)|wte|lm_head|word_embeddings)(\.token_adapter)?(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or an adapter on a base. `settings` are its run's, or the defaults."""

    name: str
    source: "ModelSource"
    settings: Settings

    @property
    def is_adapter(self) -> bool:
        return self.source.adapter is not None

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with _loading(self.name):
            return AutoTokenizer.from_pretrained(
                self.source.tokenizer_source, trust_remote_code=self.settings.trust_remote_code
            )

    def is_chat(self, tokenizer: Any) -> bool:
        return bool(tokenizer.chat_template) and self.settings.objective != "pretrain"

    def load(self, tokenizer: Any, precision: Any, device: str = "cpu", weights: BaseWeights = "quantized") -> Any:
        """The model, with its adapter unmerged. `weights` matters only if training quantised the base."""
        import torch

        from truetune.model.loading import load_base

        settings = replace(self.settings, precision=precision)
        if weights == "original" or not self.is_adapter:
            settings = replace(settings, load_in_4bit=False, load_in_8bit=False)
        model = load_base(self.source, settings, torch.device(device))
        if weights == "dequantized" and getattr(model, "is_quantized", False):
            with _loading(self.source.base):
                model.dequantize(model.dtype)
        if self.is_adapter:
            model = self._with_adapter(model, tokenizer)
        model.generation_config.eos_token_id = stop_token_ids(model.generation_config, tokenizer) or None
        return model.to(device).eval()

    def _with_adapter(self, model: Any, tokenizer: Any) -> Any:
        from transformers import GenerationConfig

        from truetune.model.lora.saved import load_adapter
        from truetune.model.vocabulary import grow_embeddings

        with _loading(self.name):
            grow_embeddings(model, _adapter_vocabulary(self._file("adapter_model.safetensors")) or len(tokenizer))
            if self._file("generation_config.json"):
                model.generation_config = GenerationConfig.from_pretrained(self.name)
        return load_adapter(model, self.source)

    def _file(self, name: str) -> Path | None:
        from truetune.model.source import find_file

        return find_file(self.name, name, None)


def find_saved(name: str | Path, trust_remote_code: bool = False) -> SavedModel:
    """Look at a model's files; loads no weights. A run's own run.yaml cannot allow remote code."""
    from truetune.model.source import resolve_source

    name = as_model(str(name), trust_remote_code)
    run = RunFolder(name)
    settings = replace(settings_behind(name) or Settings(), trust_remote_code=trust_remote_code)
    if run.exists() and run.is_active() and run.state().status == "running":
        raise InputError(f"The run in {name} is still training. Wait until it has finished.")
    changes = settings.model_config if (run.path / "adapter_config.json").is_file() else None
    source = resolve_source(Settings(model=str(name), model_config=changes, trust_remote_code=trust_remote_code))
    return SavedModel(str(name), source, replace(settings, from_scratch=False, num_train_epochs=0, max_steps=None))


def _adapter_vocabulary(file: Path | None) -> int | None:
    """The number of rows in the adapter's own copy of the embedding or head, if it has one."""
    from safetensors import safe_open

    if file is None:
        return None
    with safe_open(file, "pt") as weights:
        for key in weights.keys():  # noqa: SIM118
            if _TABLE.search(key):
                return int(weights.get_slice(key).get_shape()[0])
    return None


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
