"""A network with no route out, and "machines" on it: Linux namespaces, which all end with the test.

Names resolve from a private /etc/hosts alone, so nothing asks a DNS server either.
"""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

BRIDGE = "10.77.0.254"
_UNSHARE = "unshare --user --map-root-user --net --mount --pid --fork --kill-child --mount-proc".split()


def run_isolated(function, folder, *arguments, environment=None, timeout=1500):
    """Call `function(folder, *arguments)` in a new interpreter, inside such a network, and return its result."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "mount"))):
        pytest.skip("needs Linux's unshare, nsenter and ip")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    (folder / "call").write_bytes(pickle.dumps((function, arguments)))
    own = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    own |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_OFFLINE": "1", **(environment or {})}
    with (folder / "log").open("w") as log:
        command = [*_UNSHARE, sys.executable, "-m", __name__, folder]
        with subprocess.Popen(command, env=own, stdin=subprocess.PIPE, stdout=log, stderr=log) as done:
            done.wait(timeout)
    logs = [f"--- {file.name}\n{file.read_text()[-3000:]}" for file in sorted(folder.glob("*log"))]
    assert done.returncode == 0, "\n".join(logs)
    return pickle.loads((folder / "result").read_bytes())


def wait_until(condition, what, seconds=500):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)


class Machine:
    """A network namespace on the bridge, with a small disk of its own for its cache and its working directory."""

    def __init__(self, number, root):
        self.address = f"10.77.0.{number}"
        self.folder = root / f"machine-{number}"
        self.folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "disk", self.folder], check=True)
        self.log = root / f"machine-{number}.log"
        self.process = None
        self._link = f"machine{number}"
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self._holder.pid}/ns/net").readlink() != own, "a namespace")
        self._inside = ["nsenter", "--target", str(self._holder.pid), "--net"]
        _ip(f"link add {self._link} type veth peer name eth0 netns {self._holder.pid}")
        _ip(f"link set {self._link} master bridge0 up")
        for words in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            _ip(words, self._inside)

    def start(self, command, environment):
        cache = self.folder / "cache"
        if not cache.exists():
            cache.mkdir()
            (cache / "kernels").symlink_to(Path(os.environ["TRUETUNE_CACHE"]) / "kernels")  # slow to compile
        environment = os.environ | environment | {"TRUETUNE_CACHE": str(cache)}
        with self.log.open("a") as log:
            command = [*self._inside, *command]
            self.process = subprocess.Popen(command, env=environment, cwd=self.folder, stdout=log, stderr=log)

    def workers(self):
        with suppress(psutil.NoSuchProcess):
            return [each for each in psutil.Process(self.process.pid).children() if each.status() != "zombie"]
        return []

    def kill(self):
        """End all its processes at one stroke, so that none can tell of another's death."""
        launcher = psutil.Process(self.process.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    end(process)
        self.process.wait()

    def fill_disk(self):
        """Fill it now, and take any space that is freed until its command has ended. Then it has room again."""
        filler = (self.folder / "filler").open("wb", buffering=0)

        def fill():
            with suppress(OSError):
                while True:
                    filler.write(bytes(1 << 16))

        def keep_full(process):
            while process.poll() is None:
                fill()
                time.sleep(0.005)
            filler.close()

        Path(filler.name).unlink()
        fill()
        threading.Thread(target=keep_full, args=(self.process,), daemon=True).start()

    def cut_off(self):
        """Its packets vanish, and no connection is closed."""
        _ip(f"link set {self._link} nomaster")

    def connect(self):
        _ip(f"link set {self._link} master bridge0")


def _ip(words, inside=()):
    subprocess.run([*inside, "ip", *words.split()], check=True)


def _serve(folder):
    assert os.getpid() == 1, "this changes mounts and links, so it runs only in namespaces of its own"
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()  # however the test ends
    hosts = [f"127.0.0.1 localhost {socket.gethostname()}", *(f"10.77.0.{n} machine-{n}" for n in (1, 2, 3, 254))]
    private = {"hosts": "\n".join(hosts), "nsswitch.conf": "hosts: files", "resolv.conf": "nameserver 127.0.0.1"}
    for name, text in private.items():
        (folder / name).write_text(f"{text}\n")
        if Path("/etc", name).exists():
            subprocess.run(["mount", "--bind", folder / name, Path("/etc", name)], check=True)
    for words in ("link set lo up", "link add bridge0 type bridge", f"address add {BRIDGE}/24 dev bridge0"):
        _ip(words)
    _ip("link set bridge0 up")
    function, arguments = pickle.loads((folder / "call").read_bytes())
    (folder / "result").write_bytes(pickle.dumps(function(folder, *arguments)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
    os._exit(0)
