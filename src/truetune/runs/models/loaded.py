"""Models and tokenizers that are passed as objects. An adapter, a resume and a worker all need them as folders."""

import hashlib
import json
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from truetune import console, files
from truetune.data.cache.lookup import tokenizer_digest
from truetune.data.images.processor import PROCESSOR_FILES
from truetune.errors import InputError
from truetune.model.source import find_file
from truetune.settings.build import canonical

_NOT_COMPARED = ("dtype", "use_cache", "architectures", "transformers_version")
# What an object was when a run into a folder began to change it, so that the same call resumes.
_STARTS: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def with_folders(values: dict[str, Any], loaded: dict[str, Any]) -> dict[str, Any]:
    """`values` with a folder or a Hub id for each of the `loaded` objects. Those that cannot be used leave `loaded`."""
    tokenizer, named = loaded.pop("tokenizer", None), {}
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if tokenizer is not None:
        named["tokenizer"] = _written(tokenizer_digest(tokenizer), tokenizer)
    run = str(Path(values["output_dir"]).absolute()) if values.get("output_dir") else ""
    for setting, model in list(loaded.items()):
        if setting == "model" and run in _STARTS.get(model, ()):
            named[setting] = _STARTS[loaded.pop(setting)][run]
            continue
        named[setting] = _folder_of(model, setting, tokenizer, values.get("tokenizer"))
        if setting == "model" and run:
            _STARTS.setdefault(model, {})[run] = named[setting]
    return _from_model(loaded.get("model"), values) | values | named


def _folder_of(model: Any, setting: str, tokenizer: Any, tokenizer_name: str | None) -> str:
    origin, adapted = str(getattr(model, "name_or_path", "")), hasattr(model, "peft_config")
    if adapted and not hasattr(model, "get_base_model"):
        raise InputError(
            f"An earlier run put its adapter into this {setting}. Pass that run's folder, or load it anew."
        )
    if not adapted and _is_stored_at(model, origin):
        return origin
    tokenizer = tokenizer or _tokenizer_at(tokenizer_name or origin, setting)
    folder = _written(_digest(model, tokenizer), model, tokenizer)
    for name in PROCESSOR_FILES if origin and model.config.sub_configs else ():
        if file := find_file(origin, name, None):
            files.write_text(Path(folder, name), file.read_text(encoding="utf-8"))
    console.notice(f"The loaded {setting} is not as any folder holds it, so a copy is kept in {folder}.")
    return folder


def _from_model(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """A peft model goes on training its adapter."""
    trained = [] if model is None else [weight.requires_grad for weight in model.parameters()]
    if hasattr(model, "peft_config"):
        rank = getattr(model.active_peft_config, "r", None)
        return {"lora_r": rank} if any(trained) and "lora_r" not in map(canonical, values) else {}
    if not all(trained) and "lora_r" not in map(canonical, values):
        console.notice("The model's frozen weights stay frozen only where this object trains, and not a copy of it.")
    return {}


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
                if ours is not None and not torch.equal(ours.cpu().float(), weights.get_tensor(key).float()):
                    return False
    return not unseen


def _weight_files(name: str) -> list[Path]:
    index = find_file(name, "model.safetensors.index.json", None)
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index else {"model.safetensors"}
    return [file for each in sorted(names) if (file := find_file(name, each, None))]
