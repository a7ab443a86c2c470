"""Settings for the objective. Most are declared by the objectives that use them."""

import operator
from dataclasses import Field, dataclass, field, fields
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeFloat, setting
from truetune.objectives import OBJECTIVES

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVES)]
Group = TypeVar("Group", bound=type)


def _declarations() -> dict[str, dict[str, Field[Any]]]:
    declared: dict[str, dict[str, Field[Any]]] = {}
    for name, objective in OBJECTIVES.items():
        for entry in fields(objective):
            if entry.metadata:  # a field with none reads a setting that a group declares
                declared.setdefault(entry.name, {})[name] = entry
    return declared


# For each of the objectives' settings, its declaration in each objective that has it.
DECLARED = _declarations()


def _either(annotations: list[Any]) -> Any:
    """Several lists of choices become one, which is what the help, the page and an error show."""
    union = reduce(operator.or_, annotations)
    lists = [each for each in get_args(union) if get_origin(each) is Literal]
    if len(lists) > 1:
        return Literal[tuple(choice for each in lists for choice in get_args(each))]
    return union


def _with_declared(group: Group) -> Group:
    """Give the class a field for each setting that an objective declares."""
    for name, users in DECLARED.items():
        first = next(iter(users.values()))
        annotation = _either([each.type for each in users.values()])
        default = first.default
        helps = dict.fromkeys(each.metadata["help"] for each in users.values())
        metadata = first.metadata | {"help": " ".join(helps)}
        if name.endswith("_model"):  # a reference or a teacher
            metadata["path"] = "read"
        unusual = [f"{each.default} for {user}" for user, each in users.items() if each.default != default]
        if unusual:  # then the setting stays open until the objective is known
            metadata["shown"] = "; ".join([str(first.metadata["shown"] or default), *unusual])
            annotation = annotation | None
            default = None
        group.__annotations__[name] = annotation
        setattr(group, name, field(default=default, metadata=metadata))
    return group


@dataclass(frozen=True, kw_only=True)
@_with_declared
class ObjectiveSettings(Part):
    """Objective"""

    objective: ObjectiveName | None = setting(None, "What is learned.", shown="from the data's shape")
    router_aux_loss_coef: NonNegativeFloat | None = setting(
        None, "Weight of the experts' balance loss.", shown="the model's"
    )
    router_bias_update_rate: NonNegativeFloat = setting(
        0.0, "Step of the bias that balances DeepSeek's and GLM's experts."
    )

    if TYPE_CHECKING:  # those that code outside the objectives reads
        ref_model: str | None = None
        teacher_model: str | None = None
        teacher_base_url: str | None = None
        teacher_quantization: str | None = None
        teacher_top_k: int | None = None
        loss_type: str | None = None
        lmbda: float = 0.0
        label_smoothing: float = 0.0
        num_iterations: int = 1
