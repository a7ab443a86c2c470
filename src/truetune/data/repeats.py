"""Rows that repeat an earlier row's tokens, and its per-token columns."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truetune.data.cache.token_store import TokenStore
from truetune.data.schemas.rows import Reason

REPEATED = Reason("with the same tokens as an earlier row", "leave `deduplicate` out")


def repeated(digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Mark each digest that an earlier one equals."""
    found = np.ones(len(digests), dtype=bool)
    found[np.unique(digests, return_index=True)[1]] = False
    return found


def drop_repeats(stores: Sequence[TokenStore]) -> None:
    """Keep the first of each, through all the sources."""
    digests = np.concatenate([store.column("digest") ^ store.column("columns_digest") for store in stores])
    ends = np.cumsum([len(store) for store in stores])
    for store, own in zip(stores, np.split(repeated(digests), ends[:-1]), strict=True):
        store.drop(own, REPEATED)
