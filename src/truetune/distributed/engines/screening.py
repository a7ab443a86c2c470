"""Has the GPU's fast paths screened while a run's weights load, and gives every rank the same result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from truetune import console
from truetune.config import RunConfig
from truetune.distributed.world import World
from truetune.errors import first_line
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.screening.child import ChildScreening
from truetune.kernels.screening.first_blocks import FirstBlocks
from truetune.kernels.screening.verdicts import Screening, read_record, record_file, write_record
from truetune.model.precision import storage_dtype
from truetune.model.spec import ModelSpec
from truetune.model.weights.downloads import weight_files
from truetune.notices import Notice, send

OFF_VARIABLE = "TRUETUNE_NO_SCREENING"
_SCREENED_DEVICES = ("cuda",)
_SCREENED_FROM_WEIGHTS = 100_000_000  # a smaller model's timings are those of the host
_CHILD_SHARE = 0.4  # of the free memory, beside weights that take half of it or less


@dataclass
class Rejections:
    """The names of the fast paths that a run must not use, and what to say of them."""

    paths: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


@contextmanager
def screening_meanwhile(
    spec: ModelSpec, config: RunConfig, kernels: KernelConfig, world: World
) -> Iterator[Rejections]:
    """Screen the paths while the block runs. The result is filled in as it ends. Every rank calls this.

    One rank screens for each kind of card, and a path that any of them rejects is off on all.
    """
    rejections = Rejections()
    if world.device.type not in _SCREENED_DEVICES or not kernels.fast_paths:
        yield rejections
        return
    own = _OwnScreening(spec, config, kernels, world)
    try:
        if own.key is not None and own.is_first:
            own.start()
        yield rejections
        found = own.finish()
    finally:
        own.cancel()
    for theirs in world.distinct(found):
        rejections.paths += theirs.paths
        rejections.notices += theirs.notices
    for record in rejections.notices:
        send(record)


def remembered_rejections(spec: ModelSpec, config: RunConfig, passes: PassShapes, device: torch.device) -> list[str]:
    """Name the paths that a run with these passes will not use, if it has been screened here. No weights load."""
    kernels = KernelConfig.of(config, passes)
    if device.type not in _SCREENED_DEVICES or not kernels.fast_paths or os.environ.get(OFF_VARIABLE):
        return []
    try:
        record = read_record(record_file(FirstBlocks(spec, config, kernels, device).key()))
    except Exception:  # a model whose config cannot be cut is never screened
        return []
    if not record:
        return []
    return [verdict.path for verdict in record.verdicts if verdict.is_rejected]


class _OwnScreening:
    def __init__(self, spec: ModelSpec, config: RunConfig, kernels: KernelConfig, world: World) -> None:
        self._spec = spec
        self._config = config
        self._world = world
        self._child: ChildScreening | None = None
        self._result: Screening | None = None
        self._failure: str | None = None
        self.key: str | None = None
        try:
            if not os.environ.get(OFF_VARIABLE):
                self._blocks = FirstBlocks(spec, config, kernels, world.device)
                if self._blocks.whole_weights >= _SCREENED_FROM_WEIGHTS:
                    self.key = self._blocks.key()
        except Exception as error:  # a model whose config cannot be cut
            self._failure = first_line(error)
        keys = world.distinct(self.key)
        first_ranks = [world.minimum(world.rank if key == self.key else world.size) for key in keys]
        self.is_first = world.rank in first_ranks  # of those with its kind of card

    def start(self) -> None:
        self._result = read_record(record_file(str(self.key)))
        if self._result is not None:
            return
        if not self._spec.from_scratch:
            weight_files(self._spec.base, self._spec.revision)  # downloads them, with a progress bar
        console.say("Trying the GPU's fast paths on this model. The result is remembered.")
        share = self._share_beside_weights()
        subject = self._blocks.subject(share or 1.0)
        self._child = ChildScreening([subject])
        self._result = Screening(subject.title, self._child.verdicts[0])
        if share is None:
            self._child.wait()

    def finish(self) -> Rejections:
        if self._child is not None:
            self._child.wait()
            self._failure = self._child.failure
        found = Rejections()
        if self._failure is not None:
            text = f"The GPU's fast paths could not all be timed or tried apart from the run: {self._failure}."
            found.notices.append(Notice("screening_failed", f"{text} The start-up check still compares them."))
        if self._result is None:
            return found

        file = record_file(str(self.key))
        is_lasting = self._failure is None and not any(verdict.may_not_recur for verdict in self._result.verdicts)
        if self._child is not None and is_lasting:
            write_record(file, self._result)
        for verdict in self._result.verdicts:
            if not verdict.is_rejected:
                continue
            code = "fast_path_off"
            if verdict.result == "slower":
                code = "fast_path_slower"
            record = Notice(code, f"The fast path for {verdict.path} is off on this GPU: {verdict.reason}.")
            if is_lasting:
                record = replace(record, text=f"{record.text} To have it tried again, delete {file}.")
            found.paths.append(verdict.path)
            found.notices.append(record)
        return found

    def cancel(self) -> None:
        if self._child is not None:
            self._child.cancel()

    def _share_beside_weights(self) -> float | None:
        """Return the share of the card that the child may take as the weights load. None if they leave too little."""
        device = self._world.device
        if device.type != "cuda":
            return 1.0
        weights = self._blocks.whole_weights * storage_dtype(self._config).itemsize  # at most
        if self._config.layout.fsdp:
            weights //= self._config.layout.fsdp_shard_size or self._world.size
        free, total = torch.cuda.mem_get_info(device)
        if weights > free / 2:
            return None
        return _CHILD_SHARE * free / total
