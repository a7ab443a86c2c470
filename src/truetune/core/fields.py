"""How one setting is declared."""

from dataclasses import field
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
Fraction = Annotated[float, Ge(0), Lt(1)]


def setting(
    default: object,
    help: str,
    *,
    shown: str = "",
    aliases: tuple[str, ...] = (),
    free: bool = False,
    path: Literal["read", "written"] | None = None,
) -> Any:
    """Declare a dataclass field as a setting. Flags, YAML, keywords, help and docs all follow from it.

    Args:
        default: Its value when it is not given. None stands for one that is worked out later.
        help: What it means, in a sentence or two.
        shown: Describes a default that is worked out later.
        aliases: Its other names.
        free: It may change when a run resumes.
        path: It names a file, a folder or a Hub id, which a command reads or writes.
    """
    return field(
        default=default, metadata={"help": help, "shown": shown, "aliases": aliases, "free": free, "path": path}
    )
