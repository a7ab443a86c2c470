"""How one setting is declared."""

from dataclasses import field
from typing import Annotated, Any

from annotated_types import Ge, Gt, Lt

PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]


def setting(default: Any, help: str, *, shown: str = "", aliases: tuple[str, ...] = (), free: bool = False) -> Any:
    """`shown` describes a default that is worked out later. A `free` setting may change when a run resumes."""
    return field(default=default, metadata={"help": help, "shown": shown, "aliases": aliases, "free": free})
