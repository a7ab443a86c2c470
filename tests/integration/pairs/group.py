"""Two workers that stay alive from one call to the next, as under torchrun, so that each case starts no process."""

import multiprocessing
import os
import signal
import threading
import traceback
from contextlib import suppress

import truetune
from tests.helpers.workers import on_workers
from tests.integration.pairs.features import short_verdicts

_SECONDS_A_CALL = 300
_CALLS_A_GROUP = 12  # each run leaves its process groups behind, and their idle threads soon cost more than a start


class Group:
    """Starts its workers when they are first needed, and anew after a failure."""

    def __init__(self):
        self._pipes = []

    def call(self, function, *arguments, **keywords):
        """Call a function on both workers. Returns the first one's result, or raises its error."""
        if not self._pipes:
            self._start()
        self._calls += 1
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments, keywords))
            outcomes = [_receive(pipe) for pipe in self._pipes]
        except BaseException:
            self.close()
            raise
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        refused_alike = all(isinstance(outcome, truetune.InputError) for outcome in outcomes)
        if (errors and not refused_alike) or self._calls == _CALLS_A_GROUP:
            self.close()
        if errors:
            raise errors[0]
        return outcomes[0]

    def close(self):
        if not self._pipes:
            return
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        self._thread.join()
        self._pipes = []

    def _start(self):
        ours, theirs = zip(multiprocessing.Pipe(), multiprocessing.Pipe(), strict=True)
        self._thread = threading.Thread(target=on_workers, args=(2, _serve, theirs), kwargs={"timeout": 24 * 3600})
        self._thread.start()
        self._processes = [_receive(pipe) for pipe in ours]
        for pipe in theirs:  # so that a worker's death is seen
            pipe.close()
        self._pipes = list(ours)
        self._calls = 0


def _receive(pipe):
    assert pipe.poll(_SECONDS_A_CALL), "a worker hangs"
    return pipe.recv()


def _serve(pipes):
    rank = int(os.environ["RANK"])
    pipes[1 - rank].close()
    pipe = pipes[rank]
    pipe.send(os.getpid())
    os.environ["TRUETUNE_DEBUG"] = "1"  # an error keeps its cause
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            with short_verdicts():
                pipe.send(function(*arguments, **keywords))
        except truetune.InputError as error:
            pipe.send(error)
        except Exception:
            pipe.send(AssertionError(f"On worker {rank}:\n{traceback.format_exc()}"))
