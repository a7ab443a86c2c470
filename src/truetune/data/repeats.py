"""Rows that repeat an earlier row's tokens, and its per-token columns."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truetune.data.cache.token_store import TokenStore

REPEATED = "with the same tokens as an earlier row: leave deduplicate out"


def repeated(digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    found = np.ones(len(digests), dtype=bool)
    found[np.unique(digests, return_index=True)[1]] = False
    return found


def drop_repeats(stores: Sequence[TokenStore]) -> None:
    """Keep the first of each, through all the sources."""
    found = repeated(np.concatenate([store.column("digest") ^ store.column("columns_digest") for store in stores]))
    for store, own in zip(stores, np.split(found, np.cumsum([len(store) for store in stores])[:-1]), strict=True):
        store.drop(own, REPEATED)
