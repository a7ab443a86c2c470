"""A real S3 server, seaweedfs, on this machine's own addresses, behind a relay that can be cut."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

BUCKET = "runs"
KEY, SECRET = "test-key-of-no-account", "test-secret-of-no-account"
_WEED = shutil.which("weed") or Path(__file__).resolve().parents[2] / ".tools/seaweedfs/bin/weed"
_LOOPBACK = "127.0.0.1"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


class Relay:
    """Passes connections on to a port. While it is `down`, it drops them, in the middle of a request too."""

    def __init__(self, port, host=_LOOPBACK):
        self.down = False
        self.cut_at = None  # bytes at which it goes down, when a client sends them
        self._target = (_LOOPBACK, port)
        self._listener = socket.create_server((host, 0))
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                for pair in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink, is_request):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request and self.cut_at and self.cut_at in data:
                    self.cut_at, self.down = None, True
                    sink.sendall(data[: len(data) // 2])
                if self.down:
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


class S3Server:
    """Use it in a `with`. Clients get `environment`. `port` is the server's own, on loopback, for further relays."""

    def __init__(self, folder):
        pytest.importorskip("s3fs")
        if not Path(_WEED).exists():
            pytest.skip("needs seaweedfs, which .ci/run installs")
        self._folder = Path(folder)

    def __enter__(self):
        actions = ["Admin", "Read", "Write", "List", "Tagging"]
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": actions}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        ports = dict(zip([*_PORTS, *(f"{name}.grpc" for name in _PORTS)], _free_ports(8), strict=True))
        self.port = ports["s3.port"]
        options = ports | {"dir": self._folder, "ip": _LOOPBACK, "ip.bind": _LOOPBACK, "s3.ip.bind": _LOOPBACK}
        options |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        options |= {"master.peers": "none", "master.volumeSizeLimitMB": 64, "volume.max": 64, "volume.minFreeSpace": 0}
        options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        with (self._folder / "log").open("w") as log:
            command = [_WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
            environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # it waits 12 s for a second volume
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self.relay = Relay(self.port)
        self.environment = self.environment_for(self.relay)
        try:
            self._make_bucket()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        import s3fs

        self._process.kill()
        self._process.wait()
        self.relay.close()
        s3fs.S3FileSystem.clear_instance_cache()  # a kept client would go on asking this server's address

    def environment_for(self, relay):
        return {
            "AWS_ENDPOINT_URL": relay.url,
            "AWS_ENDPOINT_URL_S3": relay.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def client(self):
        """A client that no outage touches."""
        import s3fs

        address = {"endpoint_url": f"http://{_LOOPBACK}:{self.port}", "region_name": "us-east-1"}
        options = {"config_kwargs": {"proxies": {}}, "use_listings_cache": False}
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, client_kwargs=address, **options)

    @contextmanager
    def outage(self):
        self.relay.down = True
        try:
            yield
        finally:
            self.relay.down = False

    def _make_bucket(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection((_LOOPBACK, self.port)).close()
                with suppress(FileExistsError):
                    self.client().mkdir(BUCKET)
                return self.client().pipe_file(f"{BUCKET}/ready", b"ready" * 1000)
            except OSError:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise RuntimeError((self._folder / "log").read_text()[-2000:]) from None
                time.sleep(0.2)
