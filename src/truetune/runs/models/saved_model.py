"""Loading a run, a model folder or a Hub model for inference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.config import Settings
from truetune.data.tokenizers.overrides import complete_tokenizer
from truetune.errors import InputError, TruetuneError, first_line
from truetune.model.stop_tokens import stop_token_ids
from truetune.runs.folder import RunFolder
from truetune.runs.lineage import settings_behind

if TYPE_CHECKING:
    from truetune.model.spec import ModelSpec

_TABLE = re.compile(r"\.(embed_(tokens|in|out)|wte|lm_head|word_embeddings)(\.token_adapter)?(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class SavedModel:
    """A whole model, or an adapter on a base. `settings` are its run's, or the defaults."""

    name: str
    spec: "ModelSpec"
    settings: Settings

    @property
    def is_adapter(self) -> bool:
        return self.spec.adapter is not None

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        from truetune.runs.models.images import with_processor

        name = str(self.spec.tokenizer_source)
        with _loading(self.name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=self.settings.trust_remote_code)
            settings = Settings(trust_remote_code=self.settings.trust_remote_code)
            return with_processor(complete_tokenizer(tokenizer, name), self.spec, settings)

    def is_chat(self, tokenizer: Any) -> bool:
        return bool(tokenizer.chat_template) and self.settings.objective != "pretrain"

    def load(self, tokenizer: Any, precision: Any, device: str = "cpu") -> Any:
        """The model, with its adapter unmerged."""
        import torch

        from truetune.model.loading import load_base

        settings = replace(self.settings, precision=precision)
        if not self.is_adapter:
            settings = replace(settings, load_in_4bit=False, load_in_8bit=False)
        model = load_base(self.spec, settings, torch.device(device))
        if self.is_adapter:
            model = self.with_adapter(model, tokenizer)
        model.generation_config.eos_token_id = stop_token_ids(model.generation_config, tokenizer) or None
        return model.to(device).eval()

    def with_adapter(self, model: Any, tokenizer: Any) -> Any:
        from transformers import GenerationConfig

        from truetune.model.lora.saved import load_adapter
        from truetune.model.vocabulary import grow_embeddings

        with _loading(self.name):
            grow_embeddings(model, self.vocabulary(tokenizer))
            if self._file("generation_config.json"):
                model.generation_config = GenerationConfig.from_pretrained(self.name)
        return load_adapter(model, self.spec)

    def vocabulary(self, tokenizer: Any) -> int:
        """The rows that the adapter needs the embedding to have."""
        with _loading(self.name):
            return _adapter_vocabulary(self._file("adapter_model.safetensors")) or len(tokenizer)

    def _file(self, name: str) -> Path | None:
        from truetune.model.spec import find_file

        return find_file(self.name, name, None)


def open_saved(name: str, trust_remote_code: bool = False, moved_base: str | None = None) -> SavedModel:
    """Look at a model's files; loads no weights. A run's own run.yaml cannot allow remote code."""
    from truetune.model.spec import resolve_source
    from truetune.runs.inputs import check_base

    run = RunFolder(name)
    settings = replace(settings_behind(name) or Settings(), trust_remote_code=trust_remote_code)
    if run.exists() and run.is_active() and run.state().status == "running":
        raise InputError(f"The run in {name} is still training. Wait until it has finished.")
    changes = settings.model_config if (run.path / "adapter_config.json").is_file() else None
    named = Settings(model=str(name), model_config=changes, trust_remote_code=trust_remote_code)
    spec = resolve_source(named, moved_base)
    check_base(spec)
    return SavedModel(str(name), spec, replace(settings, from_scratch=False, num_train_epochs=0, max_steps=None))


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
