"""Servers on loopback for the export tests: real llama.cpp and Ollama, and a small stand-in for the Hub."""

import base64
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name):
    # Ollama has a folder of its own: beside llama.cpp it loads that one's ggml library, and crashes.
    tools = Path(__file__).resolve().parents[2] / ".tools"
    search = os.pathsep.join([str(tools / "bin"), str(tools / "ollama" / "bin"), os.environ["PATH"]])
    return shutil.which(name, path=search) or pytest.skip(f"needs {name} on PATH or in .tools")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command, port, ready, log, env=None):
    def call(path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=120) as response:
            return json.load(response)

    call.url = f"http://127.0.0.1:{port}/v1"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                call(ready)
                break
            except (urllib.error.URLError, ConnectionError):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-3000:]
                time.sleep(0.05)
        yield call
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:  # llama.cpp's server can hang if it is stopped amid requests
            process.kill()
            process.wait()


def llama_server(file, *options):
    port = free_port()
    command = [program("llama-server"), "-m", str(file), "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["-t", "1", "-c", "512", "-np", "1", "--no-warmup", "--offline", "-fa", "off", "--threads-http", "2"]
    command += map(str, options)
    return _serving(command, port, "/health", Path(file).parent.with_suffix(".log"))


@contextmanager
def ollama_server(home):
    """Yields `create(name, folder)`, which imports a Modelfile, and `call(path, **body)`."""
    ollama, port = program("ollama"), free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}

    def create(name, folder, modelfile="Modelfile"):
        command = [ollama, "create", name, "-f", modelfile]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    with _serving([ollama, "serve"], port, "/api/version", home / "ollama.log", env) as call:
        yield create, call


class Hub(ThreadingHTTPServer):
    """The calls that huggingface_hub makes to create a repository, commit to it and download from it."""

    WRITER, READER, XET_TOKEN = "hf_writer", "hf_reader", "xet_writer"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.refuse_commits = {}, {}, False
        self.silent_on = None  # a part of a path: such requests wait for `answering` too
        self.xorbs, self.xet_shards = [], []
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client that has given up waiting
            super().handle_error(request, address)

    def answer(self, path, token, body):
        if self.silent_on and self.silent_on in path:
            self.answering.clear()
        self.answering.wait()
        parts = path.strip("/").split("/")
        if parts[0] == "xet":
            return self._xet(parts[1:], token, body)
        if "resolve" in parts:
            return self._download("/".join(parts[:2]), "/".join(parts[4:]))
        if parts[0] == "blob":
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (self.WRITER, self.READER):
            return 401, {"error": "Invalid credentials"}
        if parts[:2] == ["api", "models"] and len(parts) == 4:
            return self._describe("/".join(parts[2:]))
        if token != self.WRITER:
            return 403, {"error": "Forbidden"}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if "xet-write-token" in parts:
            return 200, {"casUrl": f"{self.url}/xet", "accessToken": self.XET_TOKEN, "exp": int(time.time()) + 3600}
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/blob"}}}
            return 200, {"objects": [entry | upload for entry in json.loads(body)["objects"]]}
        if "preupload" in parts:
            names = [entry["path"] for entry in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith((".safetensors", ".gguf")) else "regular" for name in names}
            return 200, {"files": [{"path": n, "uploadMode": mode, "shouldIgnore": False} for n, mode in modes.items()]}
        if "commit" in parts:
            return self._commit("/".join(parts[2:4]), body)
        return (200, {}) if path.endswith(("/validate-yaml", "/auth-check/write")) else (404, {"error": path})

    def _xet(self, parts, token, body):
        """Xet's storage, for one large file whose chunks are not compressed: each has 8 bytes with its length first."""
        if token != self.XET_TOKEN:
            return 401, {"error": "Invalid credentials"}
        if parts[:2] == ["v1", "xorbs"]:
            content = b""
            while body and body[0] == 0:
                end = 8 + int.from_bytes(body[1:4], "little")
                content, body = content + body[8:end], body[end:]
            self.xorbs.append(content)
            self.blobs[hashlib.sha256(content).hexdigest()] = content
            return 200, {"was_inserted": True}
        if parts in (["shards"], ["v1", "shards"]):
            self.xet_shards.append(body)
            return 200, {"result": 1}
        return 404, {"error": "/".join(parts)}

    def _download(self, name, file):
        repo = self.repos[name]
        if repo.get("refusal") and file.endswith(".safetensors"):
            return 403, {"error": repo["refusal"]}
        return (200, repo["files"][file]) if file in repo["files"] else (404, {"error": "Entry not found"})

    def _describe(self, name):
        if (repo := self.repos.get(name)) is None:
            return 404, {"error": "Repository not found"}
        return 200, {"id": name, "private": repo["private"], "siblings": [{"rfilename": f} for f in repo["files"]]}

    def _create(self, asked):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(
            name, {"private": asked.get("private") or asked.get("visibility") == "private", "files": {}}
        )
        return status, {"url": f"{self.url}/{name}"}

    def _commit(self, name, body):
        if self.refuse_commits:
            return 403, {"error": "Private repository storage limit reached"}
        files = self.repos[name]["files"]
        for kind, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.blobs[value["oid"]]
                )
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}


class _HubHandler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        status, answer = self.server.answer(self.path.partition("?")[0], token, body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        if "/resolve/" in self.path:
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            if status != 200:
                self.send_header("X-Error-Message", answer["error"])
                self.send_header("X-Error-Code", "EntryNotFound" if status == 404 else "Forbidden")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *arguments):
        pass
