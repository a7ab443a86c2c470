"""Models and tokenizers that are passed as objects. An adapter, a resume and a worker all need them as folders."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from truetune import console, files
from truetune.config.build import canonical
from truetune.config.schema import DEPENDENT
from truetune.data.cache.lookup import tokenizer_digest
from truetune.data.images.processor import PROCESSOR_FILES
from truetune.errors import InputError
from truetune.model.capabilities import text_modules
from truetune.model.files import find_file
from truetune.model.lora.targets import shortest
from truetune.runs.folder import RunFolder

_NOT_COMPARED = ("dtype", "use_cache", "architectures", "transformers_version")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# What an object was when a run into a folder began to change it, so that the same call resumes.
_STARTS: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def with_folders(values: dict[str, Any], loaded: dict[str, Any], resumes: bool) -> dict[str, Any]:
    """`values` with a folder or a Hub id for each of the `loaded` objects. Those that cannot be used leave `loaded`."""
    tokenizer, named = loaded.pop("tokenizer", None), {}
    if hasattr(tokenizer, "image_processor"):
        console.notice("Only the processor's tokenizer is used. To change how images are read, set processor_kwargs.")
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if tokenizer is not None:
        named["tokenizer"] = _written(tokenizer_digest(tokenizer), tokenizer.save_pretrained)
    run = str(Path(values["output_dir"]).expanduser().absolute()) if resumes and values.get("output_dir") else ""
    given = {*map(canonical, values)}
    implied = _of_adapter(loaded["model"], given) if _is_peft(loaded.get("model")) else {}
    for setting, model in list(loaded.items()):
        if setting == "model" and run in _STARTS.get(model, ()) and RunFolder(run).exists():
            console.notice(f"{run} holds a run that began with this model, so the object is not read or trained again.")
            named[setting] = _STARTS[loaded.pop(setting)][run]
            continue
        named[setting] = _folder_of(model, setting, tokenizer, values.get("tokenizer"))
        if setting == "model" and run:
            _STARTS.setdefault(model, {})[run] = named[setting]
    plain = "model" in loaded and not _is_peft(loaded["model"]) and "lora_r" not in given
    if plain and len({weight.requires_grad for weight in loaded["model"].parameters()}) > 1:
        console.notice("The model's frozen weights stay frozen only where this object trains, and not a copy of it.")
    return implied | values | named


def _is_peft(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def _folder_of(model: Any, setting: str, tokenizer: Any, tokenizer_name: str | None) -> str:
    if hasattr(model, "peft_config") and not _is_peft(model):
        raise InputError(
            f"This {setting} has an adapter inside it, from an earlier run or from its folder. Pass that folder, "
            "or load the model anew, with peft."
        )
    origin = folder = str(getattr(model, "name_or_path", ""))
    base, adapters = (model.get_base_model(), {*model.peft_config}) if _is_peft(model) else (model, set())
    if adapters and getattr(base, "is_quantized", False):
        console.notice(f"The base of the loaded {setting} is quantised, so it is read again from {origin}.")
    elif not _is_stored_at(base, _plain(base.named_parameters(), adapters), origin):
        tokenizer = tokenizer or _tokenizer_at(tokenizer_name or origin, setting)
        weights = _plain(base.state_dict().items(), adapters)
        digest = _digest(_described(base.config), tokenizer_digest(tokenizer), weights)
        folder = _written(digest, partial(base.save_pretrained, state_dict=weights), tokenizer.save_pretrained)
        for name in PROCESSOR_FILES if origin and base.config.sub_configs else ():
            if file := find_file(origin, name, None):
                files.write_text(Path(folder, name), file.read_text(encoding="utf-8"))
        what = f"base of the loaded {setting}" if adapters else f"loaded {setting}"
        console.notice(f"The {what} is not as any folder holds it, so a copy is kept in {folder}.")
    if not adapters:
        return folder
    return _adapter_folder(model, setting, folder, tokenizer or _tokenizer_at(tokenizer_name or origin, setting))


def _plain(weights: Iterable[tuple[str, Any]], adapters: set[str]) -> dict[str, Any]:
    """Without those of the adapters, and by the names that they had before peft wrapped their modules."""
    return {_WRAPPERS.sub("", name): each for name, each in weights if adapters.isdisjoint(name.split("."))}


def _adapter_folder(model: Any, setting: str, base: str, tokenizer: Any) -> str:
    (name, *others), merged = model.active_adapters, any(getattr(each, "merged", False) for each in model.modules())
    if others or merged:
        raise InputError(f"The loaded {setting} must have one active adapter, which is not merged into its base.")

    def save(folder: Path) -> None:
        model.save_pretrained(folder, selected_adapters=[name])
        for file in (folder / name).glob("*"):  # peft gives a folder to an adapter that has a name
            file.replace(folder / file.name)
        config = json.loads((folder / "adapter_config.json").read_bytes()) | {"base_model_name_or_path": base}
        (folder / "adapter_config.json").write_text(json.dumps(config))

    weights = {key: each for key, each in model.state_dict().items() if name in key.split(".")}
    values = model.peft_config[name].to_dict().items()
    config = repr([base, sorted((key, sorted(each) if isinstance(each, set) else each) for key, each in values)])
    folder = _written(_digest(config, tokenizer_digest(tokenizer), weights), save, tokenizer.save_pretrained)
    console.notice(f"The adapter of the loaded {setting} is copied to {folder}.")
    return folder


def _of_adapter(model: Any, given: set[str]) -> dict[str, Any]:
    """A peft model goes on training its adapter, on a base of the same precision."""
    config, implied = model.peft_config[model.active_adapters[0]], dict[str, Any]()
    if any(weight.requires_grad for weight in model.parameters()) and hasattr(config, "r"):
        rank = max([config.r, *(getattr(config, "rank_pattern", None) or {}).values()])
        fused = getattr(config, "target_parameters", None)  # the experts' joined matrices have twice the rank
        implied |= {"lora_r": config.r if fused else rank, "lora_dropout": getattr(config, "lora_dropout", 0)}
        implied |= {"lora_target_modules": targets} if (targets := _trained_layers(model)) else {}
    bits = getattr(model.get_base_model().config, "quantization_config", None)
    if given.isdisjoint(("load_in_4bit", "load_in_8bit")) and getattr(bits, "load_in_8bit", False):
        implied["load_in_8bit"] = True
    elif given.isdisjoint(("load_in_4bit", "load_in_8bit")) and getattr(bits, "load_in_4bit", False):
        implied |= {key: getattr(bits, key) for key in ("load_in_4bit", *DEPENDENT["load_in_4bit"])}
    return {key: value for key, value in implied.items() if key not in given}


def _trained_layers(model: Any) -> list[str]:
    """Its config may choose them by a pattern, by layer or by exclusion, and name what truetune leaves frozen."""
    from truetune.model.lora.saved import lora_layers  # peft is slow to import

    base, adapter = model.get_base_model(), model.active_adapters[0]
    if any((adapter in name.split(".")) != weight.requires_grad for name, weight in base.named_parameters()):
        console.notice("The adapter's own weights train, and no others, whichever of the object's are frozen.")
    text = set(text_modules(base).values())
    trained = {
        name
        for name, layer in lora_layers(base)
        if layer in text and adapter in layer.r and (not hasattr(layer, "parameter_name") or layer.num_experts > 1)
    }
    return shortest(trained, _plain([*base.named_modules(), *base.named_parameters()], {adapter}))


def _written(digest: str, *savers: Callable[[Path], object]) -> str:
    folder = files.cache_dir() / "models" / digest[:20]
    if not folder.is_dir():
        with files.staged(folder) as staged, console.quiet_libraries():
            for save in savers:
                save(staged)
    return str(folder)


def _tokenizer_at(name: str, setting: str) -> Any:
    if not name or not find_file(str(name), "tokenizer_config.json", None):
        raise InputError(f"{setting} is a loaded model that names no tokenizer. Pass tokenizer= too.")
    return AutoTokenizer.from_pretrained(name)


def _digest(config: str, tokenizer: str, weights: dict[str, Any]) -> str:
    digest = hashlib.sha256(f"{config} {tokenizer}".encode())
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(config: Any) -> str:
    values = {key: value for key, value in config.to_dict().items() if key[0] != "_" and key not in _NOT_COMPARED}
    return json.dumps(values, sort_keys=True, default=str)


def _is_stored_at(model: Any, unseen: dict[str, Any], name: str) -> bool:
    """Whether the config and every weight are still those that it was loaded from."""
    stored = _weight_files(name) if name else []
    if not stored or getattr(model.config, "auto_map", None):
        return False
    if _described(AutoConfig.from_pretrained(name)) != _described(model.config):
        return False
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
