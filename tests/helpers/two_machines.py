"""One run on two machines that share only an S3 server, with faults at the stages of its saves.

This runs inside `namespaces.run_isolated`, and imports no ML library itself.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, suppress

from tests.helpers.namespaces import BRIDGE, Machine, wait_until
from tests.helpers.s3_server import BUCKET, Relay, S3Server

RUN = f"{BUCKET}/run"
# The request that each stage begins with. The second machine's own file is written before any.
_REQUESTS = {
    "upload": rb"PUT /\S+/rank-1\.tensors",
    "commit": rb"PUT /\S+/progress\.json",
    "removal": rb"DELETE /\S+/checkpoints/|POST /\S+\?delete",
}
# The second machine has no part in the last two, so there the faults strike the first.
STAGES = {"write": "second", "upload": "second", "commit": "first", "removal": "first"}
_PROGRAM = """
import json, pathlib, sys, time, truetune

def pace(line):
    '''Leave steps for every fault.'''
    time.sleep(2 * pathlib.Path(sys.argv[2]).exists())

try:
    print("trained", truetune.train(**json.loads(sys.argv[1]), callbacks=[pace]).steps)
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
    def __init__(self, folder, server, settings, meeting):
        self.folder = folder
        self.store = server.client()
        self.wire = _Tripwire(server.port, BRIDGE)
        self.first, self.second, self.fresh = (Machine(number, folder) for number in (1, 2, 3))
        self.slow = folder / "slow"
        self.slow.touch()
        self.environment = server.environment_for(self.wire)
        self.meeting = meeting
        settings = settings | {"output_dir": f"s3://{RUN}", "max_restarts": 2}
        self.command = [sys.executable, "-c", _PROGRAM, json.dumps(settings), str(self.slow)]

    def start(self):
        """Start those of the two that are not running, and wait for a checkpoint of both."""
        for rank, machine in enumerate([self.first, self.second]):
            if machine.process is None or machine.process.poll() is not None:
                machine.start(self.command, self.environment | self.meeting | {"RANK": str(rank), "WORLD_SIZE": "2"})
        self.wait_for_a_save(self.first, self.second)

    def finish(self, machine):
        self.slow.unlink()
        assert machine.process.wait(600) == 0
        self.store.get(f"{RUN}/", f"{self.folder}/copy/", recursive=True)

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

    def wait_for_a_save(self, *machines):
        before = max(self.committed(), default=0)

        def is_saved():
            assert all(machine.process.poll() is None for machine in machines), "the run has ended"
            time.sleep(1.5)
            return any(step > before and count == len(machines) for step, count in self.committed().items())

        wait_until(is_saved, f"a checkpoint of {len(machines)} ranks")
        print(time.strftime("%X"), self.committed(), flush=True)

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


@contextmanager
def _cluster(folder, settings, meeting):
    (folder / "s3").mkdir()
    with S3Server(folder / "s3") as server:
        yield _Cluster(folder, server, settings, meeting)


def lose_a_machine(folder, settings, fault, name):
    """Do a fault at each of that machine's stages. It comes back after the first, and stays away after the second."""
    meeting = {"TRUETUNE_RENDEZVOUS": f"{BRIDGE}:29500"}
    subprocess.Popen([sys.executable, "-m", "truetune.distributed.launch"], env=os.environ | meeting)
    with _cluster(folder, settings, meeting) as cluster:
        lost = getattr(cluster, name)
        other = cluster.second if lost is cluster.first else cluster.first

        def lose_at(stage):
            cluster.start()
            last = max(cluster.committed())
            (worker,) = other.workers()
            cluster.strike(stage, getattr(lost, fault))
            print(time.strftime("%X"), fault, "at the", stage, flush=True)
            wait_until(lambda: worker not in other.workers(), "the other machine to notice")
            assert max(cluster.committed()) >= last

        earlier, later = (stage for stage in STAGES if STAGES[stage] == name)
        lose_at(earlier)
        if name == "first":  # the run passes to the other, and back
            cluster.wait_for_a_save(other)
        lost.connect()
        lose_at(later)
        cluster.finish(other)


def fill_a_disk(folder, settings, name):
    """Fill it at each of that machine's stages, and start the same command again.

    After the first machine's stages, it is killed, though they meet there. A third then has only the run's URL.
    Returns the step from which the run was last resumed.
    """
    with _cluster(folder, settings, {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500"}) as cluster:
        machine = getattr(cluster, name)
        for stage in (stage for stage in STAGES if STAGES[stage] == name):
            cluster.start()
            last = max(cluster.committed())
            if stage == "write":  # once the file is seen, it is too late
                machine.fill_disk()
            else:
                cluster.strike(stage, machine.fill_disk)
            assert [cluster.first.process.wait(300), cluster.second.process.wait(300)] == [1, 1]
            assert max(cluster.committed()) >= last
        last = max(cluster.committed())
        cluster.start()
        if name == "second":
            cluster.finish(cluster.first)
            return last
        cluster.strike("upload", cluster.first.kill)
        assert cluster.second.process.wait(300) == 1
        last = max(cluster.committed())
        cluster.fresh.start([sys.executable, "-m", "truetune", "train", f"s3://{RUN}"], cluster.environment)
        cluster.finish(cluster.fresh)
    return last
