"""One run on two machines that share only an S3 server, with faults at the stages of its saves.

This runs inside `namespaces.run_isolated`, and imports no ML library itself.
"""

import json
import re
import socket
import sys
import threading
import time
import zlib
from contextlib import suppress

from tests.helpers.namespaces import BRIDGE, Machine, wait_until
from tests.helpers.s3_server import BUCKET, Relay, S3Server

RUN = f"{BUCKET}/run"
# The request that each stage begins with. The second machine's own file is written before any.
_REQUESTS = {
    "upload": rb"PUT /\S+/rank-1\.tensors",
    "commit": rb"PUT /\S+/progress\.json",
    "removal": rb"DELETE /\S+/checkpoints/|POST /\S+\?delete",
}
_PROGRAM = """
import json, pathlib, sys, time, truetune

def pace(line):
    '''Leave steps for every fault.'''
    time.sleep(1.5 * pathlib.Path(sys.argv[2]).exists())

try:
    truetune.train(**json.loads(sys.argv[1]), callbacks=[pace])
except truetune.TruetuneError as error:
    sys.exit(f"ended: {error}")
"""


class _Tripwire(Relay):
    """Calls `action` once, when a request matches `pattern`, before the server has that request."""

    pattern = action = None

    def _pass_on(self, source, sink, is_request):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request and self.pattern and re.search(self.pattern, data):
                    self.pattern = None
                    self.action()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class _Cluster:
    def __init__(self, folder, server, settings):
        self.store = server.client()
        self.wire = _Tripwire(server.port, BRIDGE)
        self.first, self.second, self.fresh = (Machine(number, folder) for number in (1, 2, 3))
        self.slow = folder / "slow"
        self.slow.touch()
        self.environment = server.environment_for(self.wire)
        self.command = [sys.executable, "-c", _PROGRAM, json.dumps(settings), str(self.slow)]

    def start(self, machine):
        place = {"RANK": str(int(machine is self.second)), "WORLD_SIZE": "2"}
        meeting = {"MASTER_ADDR": self.first.address, "MASTER_PORT": "29500"}
        machine.start(self.command, self.environment | place | meeting)

    def committed(self):
        """Return the number of ranks that wrote each checkpoint that the store has, after checking all its bytes."""
        ranks = {}
        for commit in self.store.glob(f"{RUN}/checkpoints/step-*/progress.json"):
            checkpoint = commit.rpartition("/")[0]
            try:
                checksums = json.loads(self.store.cat_file(f"{checkpoint}/checksums.json"))
                found = {name: f"{zlib.crc32(self.store.cat_file(f'{checkpoint}/{name}')):08x}" for name in checksums}
            except FileNotFoundError:
                assert not self.store.exists(commit), f"{checkpoint} is committed, and lacks a file"
                continue
            assert found == checksums
            ranks[int(checkpoint.rpartition("-")[2])] = sum(name.endswith(".tensors") for name in checksums)
        return ranks

    def wait_for_a_save(self, ranks):
        before = max(self.committed(), default=0)

        def is_saved():
            assert self.first.process.poll() is None, "the run has ended"
            time.sleep(1)
            return any(step > before and count == ranks for step, count in self.committed().items())

        wait_until(is_saved, f"a checkpoint of {ranks} ranks")

    def strike(self, stage, fault):
        """Do `fault` as the next save reaches `stage`."""
        struck = threading.Event()
        if stage == "write":
            before = set(self.second.folder.rglob("rank-1.tensors"))
            deadline = time.monotonic() + 300
            while not set(self.second.folder.rglob("rank-1.tensors")) - before:
                assert time.monotonic() < deadline
                time.sleep(0.002)
            fault()
            return
        self.wire.action = lambda: (fault(), struck.set())
        self.wire.pattern = _REQUESTS[stage]
        assert struck.wait(300), f"no save came to its {stage}"

    def lose_second(self, fault, stage, goes_on_alone):
        last = max(self.committed())
        (worker,) = self.first.workers()
        self.strike(stage, self.second.kill if fault == "kill" else self.second.cut_off)
        wait_until(lambda: worker not in self.first.workers(), "the first machine to notice")
        assert max(self.committed()) >= last
        if goes_on_alone:
            self.wait_for_a_save(ranks=1)
        self.second.connect()
        if self.second.process.poll() is not None:
            self.start(self.second)
        self.wait_for_a_save(ranks=2)
        print(f"outlived a {fault} at the {stage}: {self.committed()}", flush=True)


def train_through(folder, settings, faults, last_stage):
    """Lose the second machine for each fault, and then perhaps the first. The finished run is copied out."""
    (folder / "s3").mkdir()
    settings = settings | {"output_dir": f"s3://{RUN}", "max_restarts": len(faults)}
    with S3Server(folder / "s3") as server:
        cluster = _Cluster(folder, server, settings)
        cluster.start(cluster.first)
        cluster.start(cluster.second)
        cluster.wait_for_a_save(ranks=2)
        for fault in faults:
            cluster.lose_second(*fault)

        resumed_from = None
        finishing = cluster.first
        if last_stage is not None:
            cluster.strike(last_stage, cluster.first.kill)
            assert cluster.second.process.wait(300) == 1
            resumed_from = max(cluster.committed())
            finishing = cluster.fresh
            finishing.start(cluster.command, cluster.environment)
        cluster.slow.unlink()
        assert finishing.process.wait(600) == 0
        cluster.store.get(f"{RUN}/", f"{folder}/copy/", recursive=True)
    return resumed_from
