"""Runs functions where there is a simulated GPU. One child pays for the imports, and forks itself for each call."""

import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
import traceback
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest import mock

from tests.simulator import build
from tests.simulator.cards import Card

_ROOT = Path(__file__).parents[2]
_SECONDS_FOR_A_CALL = 900
_PRELOADED = (
    *("truetune.api", "truetune.training.worker", "truetune.model.lora.adapters", "truetune.data.cache.tokenizing"),
    *("truetune.distributed.engines.checkpoint", "truetune.distributed.fsdp", "truetune.exporting.hub"),
    *("truetune.kernels.cuda.attention", "truetune.kernels.cuda.feed_forward", "truetune.kernels.cuda.norms"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto", "pytest"),
    *("transformers.models.qwen3.modeling_qwen3", "transformers.models.mixtral.modeling_mixtral"),
    *("truetune.evaluation.near_copies", "peft.tuners.lora.bnb", "torch.testing._internal.distributed.fake_pg"),
    *("truetune.cli.main", "tests.simulator.test_runs", "tests.simulator.test_true_size"),
)


@dataclass(frozen=True)
class _Call:
    card: Card
    function: object
    arguments: tuple
    environments: list[dict[str, str]]  # one for each process
    computes: bool


class Simulator:
    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        load_device = f"import ctypes; ctypes.CDLL({str(build.library())!r})"  # torch looks for CUDA only once
        command = [sys.executable, "-c", f"{load_device}; from {__name__} import serve; serve({theirs.fileno()})"]
        self._server = subprocess.Popen(command, cwd=_ROOT, pass_fds=[theirs.fileno()])
        theirs.close()

    def call(self, card, function, *arguments, ranks=1, computes=True):
        """Return rank 0's `function(*arguments)`. Without `computes`, the other ranks are only imagined."""
        environments = [{}]
        if ranks > 1:
            from truetune.distributed.launch.launcher import open_store

            _store, port = open_store()
            shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": min(ranks, 8), "TORCHELASTIC_USE_AGENT_STORE": True}
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            places = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks if computes else 1)]
            environments = [{name: str(value) for name, value in place.items()} for place in places]
        self._pipe.send(_Call(card, function, arguments, environments, computes))
        error, result = self._pipe.recv()
        assert error is None, error
        return result

    def close(self):
        self._pipe.close()
        self._server.wait()


def brief_verdicts():
    """Cut a verdict to one general prompt and short answers, until the result is closed. Ten outweigh a tiny run."""
    from tests.helpers.tiny import short_answers
    from truetune.training import forgetting

    patches = ExitStack()
    patches.enter_context(short_answers())
    patches.enter_context(mock.patch.object(forgetting, "PROMPTS", forgetting.PROMPTS[:1]))
    return patches


def serve(descriptor):
    gc.set_threshold(50_000, 10, 10)
    import torch._dynamo  # noqa: F401

    from tests.simulator import device

    with warnings.catch_warnings(action="ignore"):  # of the kernels that it replaces
        device.install()
    for name in _PRELOADED:
        importlib.import_module(name)
    _lasting = brief_verdicts()
    gc.collect()
    gc.freeze()
    pipe = Connection(descriptor)
    while True:
        try:
            call = pipe.recv()
        except EOFError:
            return
        pipe.send(_answer(call))


def _answer(call):
    """Return the first error of any rank, or else the first rank's result."""
    context = multiprocessing.get_context("fork")
    workers = {}
    for environment in call.environments:
        receiving, sending = context.Pipe(duplex=False)
        workers[receiving] = context.Process(target=_work, args=(call, environment, sending))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of idle threads
            workers[receiving].start()
        sending.close()
    outcomes = {}
    try:
        while len(outcomes) < len(workers):
            ready = wait(workers.keys() - outcomes.keys(), _SECONDS_FOR_A_CALL)
            if not ready:
                return "a worker hangs", None
            outcomes[ready[0]] = ready[0].recv()
            if outcomes[ready[0]][0] is not None:
                return outcomes[ready[0]]
    except EOFError:
        return "a worker died", None
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()
    return outcomes[next(iter(workers))]


def _work(call, environment, pipe):
    from tests.helpers.workers import take_turns
    from tests.simulator import collectives, device

    os.environ.update(environment)
    take_turns()
    device.use(call.card, int(environment.get("WORLD_SIZE", 1)), call.computes)
    if not call.computes:
        collectives.imagine_peers()
    try:
        pipe.send((None, call.function(*call.arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
