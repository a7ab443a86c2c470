"""Models and tokenizers that are passed as objects. An adapter, a resume and a worker all need them as folders."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from truetune import console, files, passed
from truetune.config.build import canonical
from truetune.config.combinations import FOUR_BIT_OPTIONS
from truetune.data.cache.lookup import tokenizer_digest
from truetune.data.images.processor import PROCESSOR_FILES
from truetune.errors import InputError
from truetune.model.capabilities import text_modules
from truetune.model.files import find_file
from truetune.model.lora.targets import shortest
from truetune.model.saved_spec import SavedSpec, write_spec
from truetune.model.weights.reader import shell
from truetune.model.writing.configs import write_generation_config
from truetune.model.writing.writer import weights_of, write_adapter, write_whole
from truetune.notices import notice
from truetune.runs.folder import RunFolder
from truetune.runs.models.saved import saved_spec_in

if TYPE_CHECKING:
    from peft import PeftModel

_NOT_COMPARED = ("dtype", "use_cache", "architectures", "transformers_version")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# The folder that an object had when a run began to change it, by the run's folder. So the same call resumes.
_STARTS: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def with_folders(values: dict[str, Any], loaded: dict[str, Any], resumes: bool) -> dict[str, Any]:
    """Add to the settings a folder or a Hub id for each object, and the settings that a peft model implies.

    Args:
        values: The settings that are not objects.
        loaded: The objects, by their settings. Those that the run cannot use as they are leave it.
        resumes: Whether the call trains into `output_dir`.
    """
    folders = {}
    tokenizer = _tokenizer_of(loaded.pop("tokenizer", None))
    if tokenizer is not None:
        folders["tokenizer"] = _written(tokenizer_digest(tokenizer), tokenizer.save_pretrained)
    given = set(map(canonical, values))
    model = loaded.get("model")
    implied = _settings_of_adapter(model, given) if _is_peft(model) else {}
    run = None
    if model is not None and resumes and values.get("output_dir"):
        run = str(Path(values["output_dir"]).expanduser().absolute())
        if run in _STARTS.get(model, ()) and RunFolder(run).exists():
            text = f"{run} holds a run that began with this model, so the object is not read or trained again."
            notice("object_unused", text, settings=["model"])
            folders["model"] = _STARTS[loaded.pop("model")][run]
    for setting, each in loaded.items():
        folders[setting] = _folder_of(each, setting, tokenizer, values.get("tokenizer"))
    if "model" in loaded:
        if run:
            _STARTS.setdefault(loaded["model"], {})[run] = folders["model"]
        if not _is_peft(model) and "lora_r" not in given:
            _say_if_partly_frozen(model)
    return implied | values | folders


def _tokenizer_of(given: object) -> PreTrainedTokenizerBase | None:
    """A processor may be passed in a tokenizer's place."""
    if hasattr(given, "image_processor"):
        notice(
            "processor_unused",
            "Only the processor's tokenizer is used.",
            remedy="To change how images are read, set `processor_kwargs`.",
        )
    return getattr(given, "tokenizer", given)


def _say_if_partly_frozen(model: PreTrainedModel) -> None:
    if len({weight.requires_grad for weight in model.parameters()}) > 1:
        text = "The model's frozen weights stay frozen only where this object trains, and not a copy of it."
        notice("frozen_weights", text, settings=["model"])


def _is_peft(model: object) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def _folder_of(
    model: "PreTrainedModel | PeftModel",
    setting: str,
    tokenizer: PreTrainedTokenizerBase | None,
    tokenizer_name: str | None,
) -> str:
    """Return the folder or Hub id that the object was loaded from, if it is still the same, or else that of a copy."""
    if hasattr(model, "peft_config") and not _is_peft(model):
        raise InputError(
            f"This {setting} has an adapter inside it, from an earlier run or from its folder. Pass that folder, "
            "or load the model anew, with peft."
        )
    origin = str(getattr(model, "name_or_path", ""))

    def its_tokenizer() -> PreTrainedTokenizerBase:
        return tokenizer or _tokenizer_at(tokenizer_name or origin, setting)

    if not _is_peft(model):
        if _is_stored_at(model, dict(model.named_parameters()), origin):
            return origin
        return _copy_of(model, weights_of(model), its_tokenizer(), origin, f"loaded {setting}")
    base = model.get_base_model()
    adapters = set(model.peft_config)
    base_folder = origin
    if getattr(base, "is_quantized", False):
        notice("base_read_again", f"The base of the loaded {setting} is quantised, so it is read again from {origin}.")
    elif not _is_stored_at(base, _plain(base.named_parameters(), adapters), origin):
        weights = _plain(weights_of(base).items(), adapters)
        base_folder = _copy_of(base, weights, its_tokenizer(), origin, f"base of the loaded {setting}")
    return _copy_of_adapter(model, setting, base_folder, its_tokenizer())


def _copy_of(
    model: PreTrainedModel, weights: dict[str, Tensor], tokenizer: PreTrainedTokenizerBase, origin: str, what: str
) -> str:
    """Write a model that has changed since it was loaded, with the files of its origin that say how it is used."""

    def save_the_rest(folder: Path) -> None:
        saved = saved_spec_in(Path(origin)) if origin else SavedSpec()
        if saved != SavedSpec():
            write_spec(folder, saved)
        if not (origin and model.config.sub_configs):
            return
        for name in PROCESSOR_FILES:
            file = find_file(origin, name, None)
            if file:
                files.write_text(folder / name, file.read_text(encoding="utf-8"))

    digest = _digest(_described(model.config), tokenizer_digest(tokenizer), weights)
    folder = _written(digest, partial(_write_weights, model, weights), tokenizer.save_pretrained, save_the_rest)
    notice("object_copied", f"The {what} is not as any folder holds it, so a copy is kept with what is trained on it.")
    return folder


def _write_weights(model: PreTrainedModel, weights: dict[str, Tensor], folder: Path) -> None:
    if getattr(model, "is_quantized", False):  # only transformers knows each quantiser's format
        model.save_pretrained(folder)
        return
    write_whole(folder, shell(type(model), model.config), weights)  # the object's own modules may be wrapped by peft
    if model.can_generate():
        write_generation_config(folder, model.generation_config, None)


def _plain(named: Iterable[tuple[str, Any]], adapters: set[str]) -> dict[str, Any]:
    """Leave out what belongs to the adapters, and restore the names from before peft wrapped the modules."""
    return {_WRAPPERS.sub("", name): each for name, each in named if adapters.isdisjoint(name.split("."))}


def _copy_of_adapter(model: "PeftModel", setting: str, base: str, tokenizer: PreTrainedTokenizerBase) -> str:
    name, *others = model.active_adapters
    if others or any(getattr(module, "merged", False) for module in model.modules()):
        raise InputError(f"The loaded {setting} must have one active adapter, which is not merged into its base.")

    weights = {key: weight for key, weight in model.state_dict().items() if name in key.split(".")}
    values = model.peft_config[name].to_dict()
    in_order = sorted((key, sorted(value) if isinstance(value, set) else value) for key, value in values.items())
    digest = _digest(repr([base, in_order]), tokenizer_digest(tokenizer), weights)
    folder = _written(digest, lambda folder: write_adapter(folder, model, base, name), tokenizer.save_pretrained)
    notice("object_copied", f"The adapter of the loaded {setting} is copied, and the object stays as it is.")
    return folder


def _settings_of_adapter(model: "PeftModel", given: set[str]) -> dict[str, Any]:
    """A peft model goes on training its adapter, on a base of the same precision."""
    config = model.peft_config[model.active_adapters[0]]
    implied: dict[str, Any] = {}
    if any(weight.requires_grad for weight in model.parameters()) and hasattr(config, "r"):
        ranks = [config.r]
        if not getattr(config, "target_parameters", None):  # or the experts' joined matrices have twice the rank
            ranks += (getattr(config, "rank_pattern", None) or {}).values()
        implied |= {"lora_r": max(ranks), "lora_dropout": getattr(config, "lora_dropout", 0)}
        targets = _trained_layers(model)
        if targets:
            implied["lora_target_modules"] = targets
    if given.isdisjoint(("load_in_4bit", "load_in_8bit")):
        quantization = getattr(model.get_base_model().config, "quantization_config", None)
        if getattr(quantization, "load_in_8bit", False):
            implied["load_in_8bit"] = True
        elif getattr(quantization, "load_in_4bit", False):
            implied |= {key: getattr(quantization, key) for key in ("load_in_4bit", *FOUR_BIT_OPTIONS)}
    return {key: value for key, value in implied.items() if key not in given}


def _trained_layers(model: "PeftModel") -> list[str]:
    """Its config may choose them by a pattern, by layer or by exclusion, and name what truetune leaves frozen."""
    from truetune.model.lora.saved import lora_layers  # peft is slow to import

    base = model.get_base_model()
    adapter = model.active_adapters[0]
    if any((adapter in name.split(".")) != weight.requires_grad for name, weight in base.named_parameters()):
        text = "The adapter's own weights train, and no others, whichever of the object's are frozen."
        notice("frozen_weights", text, settings=["model"])
    text_layers = set(text_modules(base).values())
    trained = set()
    for name, layer in lora_layers(base):
        is_router = hasattr(layer, "parameter_name") and layer.num_experts <= 1
        if layer in text_layers and adapter in layer.r and not is_router:
            trained.add(name)
    return shortest(trained, _plain([*base.named_modules(), *base.named_parameters()], {adapter}))


def _written(digest: str, *savers: Callable[[Path], object]) -> str:
    folder = passed.reserve("models", digest[:20])
    if not folder.is_dir():
        with files.staged(folder) as staged, console.quiet_libraries():
            staged.mkdir()
            for save in savers:
                save(staged)
    return str(folder)


def _tokenizer_at(name: str, setting: str) -> PreTrainedTokenizerBase:
    if not name or not find_file(str(name), "tokenizer_config.json", None):
        raise InputError(f"{setting} is a loaded model that names no tokenizer. Pass tokenizer= too.")
    return AutoTokenizer.from_pretrained(name)


def _digest(config: str, tokenizer: str, weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(f"{config} {tokenizer}".encode())
    for name, tensor in weights.items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(config: PretrainedConfig) -> str:
    values = {key: value for key, value in config.to_dict().items() if key[0] != "_" and key not in _NOT_COMPARED}
    return json.dumps(values, sort_keys=True, default=str)


def _is_stored_at(model: PreTrainedModel, weights: dict[str, Tensor], name: str) -> bool:
    """Tell whether the config and every one of `weights` are still those that the model was loaded from."""
    stored_files = _weight_files(name) if name else []
    if not stored_files or getattr(model.config, "auto_map", None):
        return False
    if _described(AutoConfig.from_pretrained(name)) != _described(model.config):
        return False
    unseen = dict(weights)
    for file in stored_files:
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118
                ours = unseen.pop(key, unseen.pop(f"{model.base_model_prefix}.{key}", None))
                if ours is not None and not torch.equal(ours.cpu().float(), stored.get_tensor(key).float()):
                    return False
    return not unseen


def _weight_files(name: str) -> list[Path]:
    index = find_file(name, "model.safetensors.index.json", None)
    if index:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    else:
        names = {"model.safetensors"}
    found = [find_file(name, each, None) for each in sorted(names)]
    return [file for file in found if file]
