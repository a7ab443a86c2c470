"""Settings as other trainers spell them. A dialect is a table in a file of its own, and a line in `dialect_of`."""

from collections.abc import Collection

from truetune.config.dialects import (
    axolotl,
    llama_factory,
    llama_factory_v1,
    openai_job,
    scripts,
    training_arguments,
    trl,
)
from truetune.config.dialects.spelling import is_setting
from truetune.config.dialects.translation import Dialect, Raw, Translation, is_on, later


def _cuda_graphs(translation: Translation, value: Raw) -> None:
    """Stored runs have this key, mostly as false."""
    if is_on(value):
        translation.note("training passes are not replayed as graphs. `compile` launches fewer kernels")


_OWN_KEYS = {"loss_type": later, "steps_per_generation": trl.steps_per_generation, "cuda_graphs": _cuda_graphs}
# truetune's own files and flags also take the names of TrainingArguments and of the scripts, with truetune's defaults.
OWN = Dialect(
    "truetune",
    training_arguments.TABLE | scripts.TABLE | _OWN_KEYS,
    (*scripts.FINISH, *training_arguments.FINISH, trl.own_loss_type),
    blank_is_absent=False,
)
DIALECTS = (OWN, axolotl.DIALECT, llama_factory.DIALECT, llama_factory_v1.DIALECT, trl.DIALECT)  # of trainers


def dialect_of(in_file: Collection[str], flags: Collection[str]) -> Dialect:
    """Keys that are all truetune's are read as truetune's, even under the names that it shares with others."""
    keys = {*in_file, *flags}
    foreign = {key for key in keys if not is_setting(key)}
    telling = {key for key in foreign if OWN.rule(key) is None}  # which only another trainer has
    if "training_file" in in_file:
        return openai_job.DIALECT
    if "train_dataset" in in_file and llama_factory_v1.TELLING & keys:
        return llama_factory_v1.DIALECT
    if {"model", "data", "format_version"} & set(in_file):
        return OWN
    if in_file and all(map(is_setting, in_file)):
        return OWN
    if not in_file and "model" in flags:
        return OWN
    if "base_model" in keys and any(map(axolotl.DIALECT.rule, telling)):
        return axolotl.DIALECT
    if {"stage", "finetuning_type", "template", "dataset_dir"} & keys:
        return llama_factory.DIALECT
    if any(map(trl.DIALECT.rule, telling)) or (foreign and {"model_name_or_path", "dataset_name"} <= {*in_file}):
        return trl.DIALECT
    return OWN
