"""What all groups of settings have in common."""

from dataclasses import dataclass

from truetune.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Part:
    """A group of settings. `None` stands for a default that depends on the model, the data or the machine."""

    def changed(self, *names: str) -> list[str]:
        """Return those of `names` that are not at their default."""
        return [name for name in names if getattr(self, name) != self.__dataclass_fields__[name].default]

    def need(self, *names: str) -> None:
        """Raise `InputError` if one of `names` has no value."""
        for name in names:
            if not getattr(self, name):
                raise InputError(f"--{name} is missing. {self.__dataclass_fields__[name].metadata['help']}")
