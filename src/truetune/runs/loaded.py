"""Models and tokenizers that are passed as objects. An adapter, a resume and a worker all need them as folders."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from truetune import console, files
from truetune.data.cache.lookup import tokenizer_digest
from truetune.errors import InputError
from truetune.model.source import find_file

_NOT_COMPARED = ("dtype", "use_cache", "architectures", "transformers_version")


def with_folders(values: dict[str, Any], loaded: dict[str, Any]) -> dict[str, Any]:
    """`values` with a folder or a Hub id for each of the `loaded` objects."""
    tokenizer, named = loaded.pop("tokenizer", None), {}
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if tokenizer is not None:
        named["tokenizer"] = _written(tokenizer_digest(tokenizer), tokenizer)
    for setting, model in loaded.items():
        origin = str(getattr(model, "name_or_path", ""))
        if not hasattr(model, "peft_config") and _is_stored_at(model, origin):
            named[setting] = origin
            continue
        own = tokenizer or _tokenizer_at(values.get("tokenizer") or origin, setting)
        named[setting] = _written(_digest(model, own), model, own)
        console.notice(f"The loaded {setting} is not as any folder holds it, so a copy is kept in {named[setting]}.")
    return values | named


def _written(digest: str, *parts: Any) -> str:
    folder = files.cache_dir() / "models" / digest[:20]
    if not folder.is_dir():
        with files.staged(folder) as partial, console.quiet_libraries():
            for part in parts:
                part.save_pretrained(partial)
    return str(folder)


def _tokenizer_at(name: str, setting: str) -> Any:
    if not name or not find_file(str(name), "tokenizer_config.json", None):
        raise InputError(f"{setting} is a loaded model that names no tokenizer. Pass tokenizer= too.")
    return AutoTokenizer.from_pretrained(name)


def _digest(model: Any, tokenizer: Any) -> str:
    digest = hashlib.sha256(f"{_described(model.config)} {tokenizer_digest(tokenizer)}".encode())
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(config: Any) -> str:
    values = {key: value for key, value in config.to_dict().items() if key[0] != "_" and key not in _NOT_COMPARED}
    return json.dumps(values, sort_keys=True, default=str)


def _is_stored_at(model: Any, name: str) -> bool:
    """Whether the config and every weight are still those that it was loaded from."""
    stored = _weight_files(name) if name else []
    if not stored or getattr(model.config, "auto_map", None):
        return False
    if _described(AutoConfig.from_pretrained(name)) != _described(model.config):
        return False
    unseen = dict(model.named_parameters())
    for file in stored:
        with safe_open(file, "pt") as weights:
            for key in weights.keys():  # noqa: SIM118
                ours = unseen.pop(key, unseen.pop(f"{model.base_model_prefix}.{key}", None))
                if ours is not None and not torch.equal(ours.cpu(), weights.get_tensor(key).to(ours.dtype)):
                    return False
    return not unseen


def _weight_files(name: str) -> list[Path]:
    index = find_file(name, "model.safetensors.index.json", None)
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    return [file for each in sorted(names) if (file := find_file(name, each, None))]
