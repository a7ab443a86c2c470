"""The reference model's log-probs. They are computed once, before training, so no second model is ever held."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from truetune import console, files
from truetune.errors import check_version
from truetune.training.steps import Split, Stepper

FORMAT_VERSION = 1
FILE_NAME = "reference.logprobs"


class References:
    def __init__(self) -> None:
        self._tables: dict[str, Tensor] = {}
        self._wanted: list[tuple[Split, list[int]]] = []

    def want(self, split: Split, steps: Sequence[list[int]], own_first_step: bool = False) -> None:
        """Ask for the examples of these steps. They run in the same groups as in training, for the same bits."""
        if split.reference is not None:
            self._tables[split.name] = split.reference
            self._wanted += [(split, indices) for indices in steps[own_first_step:]]
        if split.mismatched is not None:
            self.want(split.mismatched, steps)

    def missing(self) -> list[tuple[Split, list[int]]]:
        return [(split, at) for split, at in self._wanted if self._tables[split.name][at].isnan().any()]

    def compute(self, stepper: Stepper, should_stop: Callable[[], bool] = lambda: False) -> None:
        if not (missing := self.missing()):
            return
        with console.progress("reference log-probs", sum(len(indices) for _, indices in missing)) as advance:
            for split, indices in missing:
                self._tables[split.name][indices] = stepper.log_probs(stepper.gather(split, indices))
                advance(len(indices))
                if should_stop():
                    return

    def assume_none(self) -> None:
        for table in self._tables.values():
            table.zero_()

    def save(self, folder: Path) -> None:
        if self._tables:
            with files.staged(folder / FILE_NAME) as partial:
                save_file(self._tables, partial, {"format_version": str(FORMAT_VERSION)})

    def load(self, folder: Path) -> None:
        """What is missing or damaged is computed again."""
        file = folder / FILE_NAME
        with suppress(FileNotFoundError, SafetensorError), safe_open(file, "pt") as stored:
            check_version(str(file), int(stored.metadata()["format_version"]), FORMAT_VERSION)
            for name in self._tables.keys() & stored.keys():
                self._tables[name].copy_(stored.get_tensor(name))
