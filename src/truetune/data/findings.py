"""What a user should know about the data, in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.cache.token_store import MALFORMED
from truetune.data.repeats import repeated
from truetune.data.schemas.ledger import rows
from truetune.data.schemas.rows import without_advice
from truetune.data.selection import Selection
from truetune.data.tokenized_sources import Part
from truetune.errors import InputError

_LISTED_REASONS = 8


def losses(part: Part) -> list[str]:
    """What was dropped, cut or taken in a special way."""
    store, found = part.store, []
    dropped = sorted(store.dropped().items(), key=lambda entry: -entry[1][0])
    for reason, (count, first) in dropped[:_LISTED_REASONS]:
        if reason == MALFORMED:
            found.append(f"Skipped {rows(count)} as malformed. The first is {first}: {store.facts['skipped'][0][2]}.")
        else:
            found.append(dropped_line(reason, count, first))
    if rest := dropped[_LISTED_REASONS:]:
        found.append(
            f"Dropped {rows(sum(count for _, (count, _) in rest))} of {part.name} for {len(rest):,} other reasons."
        )
    if len(cut := np.flatnonzero(store.column("truncated"))):
        found.append(
            f"Truncated {rows(len(cut))} to max_length, with no end token added. The first is {store.origin(cut[0])}."
        )
    return found + store.remarks(part.name)


def dropped_line(reason: str, count: int, first: str) -> str:
    what = without_advice(reason)
    advice = reason.removeprefix(what).removeprefix(": ")
    return f"Dropped {rows(count)} {what}. The first is {first}." + (f" To keep them, {advice}." if advice else "")


def need_rows(part: Part) -> None:
    if part.has_no_rows:
        raise InputError(f"No row of {part.name} is left to train on. {' '.join(losses(part))}")


def duplicates(train: Sequence[Selection]) -> list[str]:
    digests = _digests(train, "digest")
    if not (found := repeated(digests)).any():
        return []
    first = int(found.argmax())
    pair = f"{_origin(train, first)} repeats {_origin(train, int((digests == digests[first]).argmax()))}"
    return [f"Duplicates: {rows(int(found.sum()))} with the same tokens as an earlier row. {pair}. See deduplicate."]


def overlap(train: Sequence[Selection], held_out: Sequence[Selection]) -> list[str]:
    """Evaluation rows that training has too. A fraction of a text is held out by window, and cannot be compared."""
    held_out = [s for s in held_out if s.part.kind != "text" or len(s) == len(s.examples)]
    if not held_out:
        return []
    same, same_prompt = (
        np.isin(_digests(held_out, name), _digests(train, name)) for name in ("digest", "prompt_digest")
    )
    return [
        f"Overlap: the training data has {what} {int(found.sum()):,} of {len(found):,} evaluation rows. "
        f"The first is {_origin(held_out, int(found.argmax()))}."
        for found, what in ((same, "a copy of"), (same_prompt & ~same, "the prompt, with another answer, of"))
        if found.any()
    ]


def _kept_rows(selection: Selection) -> NDArray[np.intp]:
    return np.arange(len(selection.part.store)) if selection.part.kind == "text" else selection.indices


def _digests(selections: Sequence[Selection], name: str) -> NDArray[Any]:
    return np.concatenate([selection.part.store.column(name)[_kept_rows(selection)] for selection in selections])


def _origin(selections: Sequence[Selection], index: int) -> str:
    for selection in selections:
        if index < len(kept := _kept_rows(selection)):
            break
        index -= len(kept)
    return selection.part.store.origin(kept[index])
