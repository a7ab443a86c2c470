"""Tell the splits of a folder or repository from its files' names, and choose one."""

import re
from collections.abc import Iterable

from truetune.config.sources import Source
from truetune.data.wording import listed
from truetune.errors import InputError
from truetune.notices import notice

_SHARD = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")
_SPELLINGS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def in_number_order(names: Iterable[str]) -> list[str]:
    """Sort names so that part-2 comes before part-10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits.group().zfill(20), name))


def pick_split(source: Source, splits: list[str], evaluation: bool) -> str:
    """Choose the split to read. `evaluation` prefers the validation or test split, where the source names none."""
    wanted = ["validation", "test"] if evaluation else ["train"]
    if source.split:
        wanted = [source.split]
    found = [split for name in wanted for split in splits if re.fullmatch(_spellings(name), split)]
    if not found and (source.split or len(splits) != 1):
        remedy = "Choose one with `dataset_split`."
        if evaluation:
            remedy = "Give its entry in `eval_data` a split."
        raise InputError(
            f"{source.path} has no split {wanted[0]!r}. Its splits are {', '.join(splits)}.", remedy=remedy
        )
    if source.split in splits:
        split = source.split
    else:
        split = (found or splits)[0]
    if not source.split and (len(splits) > 1 or not found):
        notice("split_chosen", f"{source.path} has the splits {', '.join(splits)}. Using {split}.")
    return split


def files_of_split(names: list[str], source: Source, evaluation: bool) -> list[str]:
    """Return the files of the split that is wanted.

    A folder with train.jsonl and test.jsonl has splits, and the test rows must not be trained on.
    """
    splits = _by_shard_name(names) or _by_word(names, source.split or "train")
    if source.split or len(splits) > 1:
        splits = splits or {"train": names}
        return splits[pick_split(source, list(splits), evaluation)]
    say_mixed_splits(names, source, evaluation)
    return names


def say_mixed_splits(names: list[str], source: Source, evaluation: bool) -> None:
    """Say where one of `names`, which are all read, is named as a split that does not belong."""
    splits = _by_word(names, "train")
    held_out = [*splits.get("test", ()), *splits.get("validation", ())]
    if evaluation and len(splits) > 1 and "train" in splits:
        notice("splits_mixed", f"All files of {source.path} are evaluated on, and so is {listed(splits['train'])}.")
    elif not evaluation and held_out:
        notice("splits_mixed", f"All files of {source.path} are trained on, and so is {listed(held_out)}.")


def _by_shard_name(names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        shard = _SHARD.fullmatch(name)
        if not shard:
            return {}
        splits.setdefault(shard.group(1), []).append(name)
    if not any("train" in split for split in splits):
        return {}
    return splits


def _by_word(names: list[str], asked: str) -> dict[str, list[str]]:
    splits = {}
    for split in dict.fromkeys([*_SPELLINGS, asked]):
        word = re.compile(rf"(?<![a-z])({_spellings(split)})(?![a-z])", re.IGNORECASE)
        named = [name for name in names if word.search(name)]
        if named:
            splits[split] = named
    if asked == "train" and "train" in splits:  # training_set/test.jsonl is a test file
        others = {name for split, named in splits.items() if split != "train" for name in named}
        splits["train"] = [name for name in splits["train"] if name not in others] or splits["train"]
    return splits


def _spellings(split: str) -> str:
    return _SPELLINGS.get(split, re.escape(split))
