"""The labels of a run that classifies: which there are, and what a user should know of them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from truetune.data.selection import Selection, label_counts
from truetune.data.wording import count_rows, listed, quoted
from truetune.errors import InputError
from truetune.notices import Notice

MOST_LABELS = 1000  # an evaluation scores each one for each row
_FEWEST_ROWS_TO_JUDGE = 20


def all_labels(selections: Sequence[Selection], of_model: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the labels that a row can get, in order: those of the rows, and those that the model was trained on."""
    labels = set(label_counts(selections))
    if len(labels) > MOST_LABELS:
        raise InputError(
            f"The data has {len(labels):,} different labels, and classify takes {MOST_LABELS:,} at most.",
            remedy="To learn them as free answers, set `objective=sft` and `columns=prompt=text,completion=label`. "
            "To learn the text alone, set `objective=pretrain`.",
            code="too_many_labels",
        )
    return tuple(sorted(labels.union(of_model))) if labels else ()


def label_findings(train: Sequence[Selection], held_out: Sequence[Selection]) -> list[Notice]:
    """Return notices of labels that look wrong, or that cannot be learned."""
    trained = label_counts(train)
    evaluated = label_counts(held_out)
    every = trained + evaluated
    found = _spelled_twice(every) + _contradicted(train)
    if len(every) == 1:
        found.append(Notice("one_label", f"Every row has the label {quoted(min(every))}, so no choice is learned."))
    if every.total() >= _FEWEST_ROWS_TO_JUDGE and 2 * len(every) > every.total():
        text = f"{count_rows(every.total())} have {len(every):,} different labels, which look like free answers."
        found.append(
            Notice("labels_are_answers", text, remedy="If the text alone is wanted, set `objective=pretrain`.")
        )
    unseen = sorted(evaluated.keys() - trained.keys())
    if unseen:
        text = f"No training row has these labels of the evaluation rows: {listed(list(map(quoted, unseen)))}."
        found.append(Notice("labels_not_trained", text))
    return found


def _spelled_twice(labels: Counter[str]) -> list[Notice]:
    firsts: dict[str, str] = {}
    for label in labels:
        first = firsts.setdefault(label.casefold().removesuffix(".0"), label)
        if first != label:
            text = f"{quoted(first)} and {quoted(label)} are taken as two labels. If they are one, spell them alike."
            return [Notice("labels_alike", text)]
    return []


def _contradicted(train: Sequence[Selection]) -> list[Notice]:
    """Name a text that one source gives two labels."""
    for selection in train:
        if not selection.part.store.facts["labels"]:
            continue
        prompts = selection.column("prompt_digest")
        labels = selection.column("label")
        _, firsts, places = np.unique(prompts, return_index=True, return_inverse=True)
        differing = np.flatnonzero(labels != labels[firsts[places]])
        if len(differing):
            row = int(differing[0])
            text = (
                f"Labels disagree: {count_rows(len(differing))} with the text of an earlier row, and another label. "
                f"The first is {selection.origin(row)}, against {selection.origin(int(firsts[places[row]]))}."
            )
            return [Notice("labels_disagree", text)]
    return []
