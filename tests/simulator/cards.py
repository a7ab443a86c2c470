"""The cards that can be simulated."""

from dataclasses import dataclass

GIB = 2**30
CONTEXT_BYTES = 500 << 20  # what CUDA's context takes before any tensor


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gib: float

    @property
    def bytes(self):
        return int(self.gib * GIB)


T4 = Card("simulated T4", (7, 5), 14.5)
A100 = Card("simulated A100", (8, 0), 79.1)
RTX4090 = Card("simulated RTX 4090", (8, 9), 23.6)
H100 = Card("simulated H100", (9, 0), 79.1)
