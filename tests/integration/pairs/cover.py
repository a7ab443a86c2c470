"""A few cases in which every two features meet: a greedy covering array."""

import functools
import itertools
import random
from typing import NamedTuple

from tests.integration.pairs.features import FEATURES, Case, refusal

# Beside a pair, these bring no refusal of their own. Of the two objectives, one takes chats and the other tokens.
_HARMLESS = (Case("sft", "full", "one", "file"), Case("pretrain", "full", "one", "file"))


class Cover(NamedTuple):
    trained: list[Case]  # between them, they hold every pair that is not refused
    refused: list[Case]  # one for each other pair, so that a refusal hides nothing else


def pairs_of(case):
    """Return the pairs of a case's features. A feature is its kind and its name."""
    return list(itertools.combinations(case._asdict().items(), 2))


def all_pairs():
    by_kind = [[(kind, name) for name in names] for kind, names in FEATURES.items()]
    return [pair for kinds in itertools.combinations(by_kind, 2) for pair in itertools.product(*kinds)]


@functools.cache
def cover(seed=0):
    rng = random.Random(seed)
    alone = {pair: min((case._replace(**dict(pair)) for case in _HARMLESS), key=_is_refused) for pair in all_pairs()}
    allowed = {pair: case for pair, case in alone.items() if not _is_refused(case)}
    missing = dict.fromkeys(allowed)  # in order, as a set of strings is not
    trained = []
    while missing:
        pair = next(iter(missing))
        case = _best_with(pair, missing, allowed, rng)
        trained.append(case)
        for covered in pairs_of(case):
            missing.pop(covered, None)
    return Cover(trained, list(dict.fromkeys(case for pair, case in alone.items() if pair not in allowed)))


def sample(cases, count, seed):
    """Choose so many cases, each with the most features that the earlier ones lack."""
    cases = random.Random(seed).sample(cases, len(cases))
    missing = {name for case in cases for name in case}
    chosen = []
    for _ in range(count):
        chosen.append(max(cases, key=lambda case: len(missing.intersection(case))))
        missing -= set(chosen[-1])
    return chosen


def _best_with(pair, missing, allowed, rng):
    """Return a case with this pair that is not refused, and that holds the most of the missing pairs."""
    choices = FEATURES | {kind: [name] for kind, name in pair}
    cases = [Case(*names) for names in itertools.product(*choices.values())]
    rng.shuffle(cases)
    cases.sort(key=lambda case: -sum(each in missing for each in pairs_of(case)))
    return next(case for case in cases if all(each in allowed for each in pairs_of(case)) and not _is_refused(case))


def _is_refused(case):
    return refusal(case) is not None
