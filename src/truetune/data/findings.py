"""What a user should know about the data: what is dropped or cut, duplicates, and overlap with the held-out rows."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from truetune.data.cache.token_store import MALFORMED
from truetune.data.repeats import repeated
from truetune.data.schemas.rows import Reason
from truetune.data.selection import Selection
from truetune.data.tokenized_sources import Part
from truetune.data.wording import count_rows
from truetune.errors import InputError
from truetune.notices import Notice

_LISTED_REASONS = 8


def losses(part: Part) -> dict[Hashable, Notice]:
    """Return what was dropped, cut or taken in a special way, each under a key that has no count in it."""
    store = part.store
    found: dict[Hashable, Notice] = {}
    dropped = sorted(store.dropped().items(), key=lambda entry: -entry[1].rows)
    for reason, (count, first) in dropped[:_LISTED_REASONS]:
        if reason == MALFORMED:
            _, _, cause = store.facts["skipped"][0]
            text = f"Skipped {count_rows(count)} as malformed. The first is {first}: {cause}."
            found[reason] = Notice("rows_skipped", text, ("bad_rows",), store.facts["skipped_remedy"])
        else:
            found[reason] = dropped_notice(reason, count, first)
    rest = dropped[_LISTED_REASONS:]
    if rest:
        count = sum(tally.rows for _, tally in rest)
        text = f"Dropped {count_rows(count)} of {part.name} for {len(rest):,} other reasons."
        found["other reasons"] = Notice("rows_dropped", text)
    cut = np.flatnonzero(store.column("truncated"))
    if len(cut):
        text = f"Truncated {count_rows(len(cut))} to max_length, with no end token added."
        found["truncated"] = Notice("rows_truncated", f"{text} The first is {store.origin(cut[0])}.", ("max_length",))
    return found | store.remarks().notices(part.name, lambda file, line: store.files[file].place(line))


def dropped_notice(reason: Reason, count: int, first: str) -> Notice:
    """Word the rows that were dropped for one reason."""
    remedy = f"To keep them, {reason.remedy}." if reason.remedy else ""
    return Notice("rows_dropped", f"Dropped {count_rows(count)} {reason.text}. The first is {first}.", (), remedy)


def nothing_left(text: str, found: Sequence[Notice]) -> InputError:
    """Return the error for a source whose rows are all lost, as `found` says."""
    causes = " ".join(each.text for each in found)
    remedies = dict.fromkeys(each.remedy for each in found if each.remedy)
    return InputError(f"{text} {causes}", remedy=" ".join(remedies), code="no_rows_left")


def need_rows(part: Part) -> None:
    """Refuse a source that has no row left."""
    if part.has_no_rows:
        raise nothing_left(f"No row of {part.name} is left to train on.", list(losses(part).values()))


def duplicates(train: Sequence[Selection]) -> list[Notice]:
    """Return a notice of the training examples that repeat an earlier one, if any do."""
    digests = _digests(train, "digest")
    found = repeated(digests)
    if not found.any():
        return []
    repeat = int(found.argmax())
    original = int((digests == digests[repeat]).argmax())
    text = (
        f"Duplicates: {count_rows(int(found.sum()))} with the same tokens as an earlier row. "
        f"{_origin(train, repeat)} repeats {_origin(train, original)}."
    )
    return [Notice("duplicate_rows", text, remedy="To drop them, set `deduplicate=true`.")]


def overlap(train: Sequence[Selection], held_out: Sequence[Selection]) -> list[Notice]:
    """Name evaluation rows that training has too. Text that is held out by window cannot be compared."""
    held_out = [each for each in held_out if each.part.kind != "text" or len(each) == len(each.examples)]
    if not held_out:
        return []
    same = np.isin(_digests(held_out, "digest"), _digests(train, "digest"))
    same_prompt = np.isin(_digests(held_out, "prompt_digest"), _digests(train, "prompt_digest")) & ~same
    return [
        overlap_notice(what, int(found.sum()), len(found), _origin(held_out, int(found.argmax())))
        for found, what in ((same, "a copy of"), (same_prompt, "the prompt, with another answer, of"))
        if found.any()
    ]


def overlap_notice(what: str, count: int, total: int, first: str) -> Notice:
    """Word how many evaluation rows the training data has too."""
    text = f"Overlap: the training data has {what} {count:,} of {total:,} evaluation rows. The first is {first}."
    return Notice("eval_overlap", text)


def _kept_rows(selection: Selection) -> NDArray[np.intp]:
    if selection.part.kind == "text":
        return np.arange(len(selection.part.store))
    return selection.indices


def _digests(selections: Sequence[Selection], name: str) -> NDArray[np.uint64]:
    return np.concatenate([selection.part.store.column(name)[_kept_rows(selection)] for selection in selections])


def _origin(selections: Sequence[Selection], index: int) -> str:
    for selection in selections:
        kept = _kept_rows(selection)
        if index < len(kept):
            return selection.part.store.origin(kept[index])
        index -= len(kept)
    raise IndexError(index)
