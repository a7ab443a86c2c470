"""Hub datasets, with the real client against a server on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.helpers.datakit import prepared, trained_texts
from truetune.errors import InputError

CARD = """---
configs:
- config_name: one
  data_files:
  - {split: train, path: one/a-*}
  - {split: test, path: [one/b.csv]}
- config_name: two
  data_dir: two
---
"""
MAIN, OLD = "a" * 40, "b" * 40


def answer(text):
    return f"prompt,completion\nred,{text}\n"


FILES = {
    ("plain", MAIN): {"data/train-00000-of-00001.csv": answer("007"), "data/test_hard-00000-of-00001.csv": answer("1")},
    ("script", MAIN): {"script.py": "", "urls/train.txt": "a"},
    ("notes", MAIN): {"requirements.txt": "a", "a.txt": "a", "b.txt": "a", "1.csv": answer("1"), "2.csv": answer("2")},
    ("card", MAIN): {
        "README.md": "---\nconfigs:\n- {config_name: default, data_files: data/*}\n---\n",
        "data/a.csv": answer("a"),
        "data/b.xz": "",
    },
    ("classes", MAIN): {
        "README.md": "---\ndataset_info:\n  features:\n  - {name: prompt, dtype: string}\n"
        "  - {name: completion, dtype: {class_label: {names: {'0': cat, '1': dog}}}}\n"
        "configs:\n- {config_name: default, data_files: '**.jsonl'}\n---\n",
        "deep/er/a.jsonl": '{"prompt": "red", "completion": 1}',
    },
    ("plain", OLD): {"rows.csv": answer("old")},
    ("configs", MAIN): {
        "README.md": CARD,
        "one/a-0.csv": answer("a"),
        "one/b.csv": answer("b"),
        "two/c.csv": answer("c"),
    },
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        words = self.path.partition("?")[0].strip("/").split("/")
        if words[:2] == ["api", "datasets"]:
            if words[4:5] == ["tree"]:  # a file on each page
                names, page = list(FILES[words[3], words[5]]), int(self.path.partition("page=")[2] or 0)
                link = f'<http://{self.headers["Host"]}/{"/".join(words)}?page={page + 1}>; rel="next"'
                entry = {"type": "file", "path": names[page], "size": 1, "oid": MAIN}
                return self.reply(200, json.dumps([entry]), {"Link": link} if names[page + 1 :] else {})
            name, commit = (
                words[3],
                {"main": MAIN, "v1": OLD, MAIN: MAIN, OLD: OLD}.get(words[5] if words[5:] else "main"),
            )
            if (name, commit) not in FILES:
                return self.reply(404, "", {"X-Error-Code": "RepoNotFound" if commit else "RevisionNotFound"})
            siblings = [{"rfilename": file} for file in FILES[name, commit]][:1]  # cut short
            return self.reply(200, json.dumps({"id": f"local/{name}", "sha": commit, "siblings": siblings}), {})
        text = FILES[words[2], words[4]]["/".join(words[5:])]
        return self.reply(200, text, {"X-Repo-Commit": words[4], "ETag": hashlib.sha1(text.encode()).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, text, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(text)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("local/plain", {}, "007"),
        ("local/classes", {}, "dog"),
        ("hf://datasets/local/configs/two", {}, "c"),
        ("hf://datasets/local/plain", {"dataset_split": "test_hard"}, "1"),
        ("hf://datasets/local/configs/two/*.csv", {}, "c"),
        ("local/plain", {"dataset_revision": "v1"}, "old"),
        ("local/configs", {"dataset_config": "one"}, "a"),
        ("local/configs", {"dataset_config": "one", "dataset_split": "test"}, "b"),
        ({"path": "local/configs", "config": "two"}, {}, "c"),
    ],
)
def test_config_split_and_revision_pick_the_rows(hub, tokenizer, name, settings, expected):
    data, _ = prepared(name, tokenizer, **settings)
    assert len(data.train) == 1 and trained_texts(data.train[0], tokenizer) == [f"{expected}<|im_end|>"]
    assert data.train.origin(0).startswith("local/")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("local/absent", {}, "neither a local path nor a dataset"),
        ("local/plain", {"dataset_revision": "v9"}, "no revision 'v9'"),
        ("local/plain", {"dataset_split": "dev"}, "no split 'dev'.*test_hard"),
        ("local/script", {}, "made by a script"),
        ("local/configs", {}, "one, two. Choose one with --dataset_config"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(hub, tokenizer, name, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(name, tokenizer, **settings)


def test_every_file_of_every_page_is_read_or_named(hub, tokenizer):
    data, notices = prepared("local/notes", tokenizer)
    assert len(data.train) == 2 and all(name in notices for name in ("requirements.txt", "a.txt", "b.txt"))
    assert "data/b.xz" in prepared("local/card", tokenizer)[1]


def test_a_downloaded_dataset_works_offline(hub, tokenizer, monkeypatch):
    online, _ = prepared("local/plain", tokenizer)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline, notices = prepared("local/plain", tokenizer)
    assert offline.fingerprint == online.fingerprint and "cannot be reached" in notices
