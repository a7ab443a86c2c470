"""Slices of a source, and streams of files, Hub datasets and iterables."""

import gzip
import hashlib
import io
import itertools
import json
import shutil
import threading
import tracemalloc
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

import truetune
from tests.helpers.tiny import pair_rows, read_jsonl, sft_rows, step_lines, write_jsonl
from tests.helpers.workers import train_on
from truetune import InputError
from truetune.data.sources.formats import readers
from truetune.runs.given import read_given
from truetune.runs.setup import open_run
from truetune.training.sources import training_steps


def row(number):
    return {"prompt": "cat " * (1 + number % 3), "completion": f"n{number}n"}


@pytest.fixture
def shards(tmp_path):
    """Rows 0 to 49, in files of 20, 5 and 25."""
    for name, numbers in enumerate((range(20), range(20, 25), range(25, 50))):
        write_jsonl(tmp_path / f"part-{name}.jsonl", list(map(row, numbers)))
    return str(tmp_path / "part-*.jsonl")


@pytest.fixture
def numbers(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    return lambda paths: [int(tokenizer.decode(p.tokens[p.trained]).split("n")[1]) for p in paths]


@pytest.fixture
def kept(tiny_llama, numbers):
    def kept(data, **settings):
        train = truetune.inspect(model=tiny_llama, data=data, **settings).train
        return numbers(train[index].paths[0] for index in range(len(train)))

    return kept


@pytest.fixture
def stream(tiny_llama, numbers):
    """The rows of each step of a stream, with no model loaded."""

    def stream(data, **settings):
        usual = {"model": tiny_llama, "streaming": True, "max_steps": 1, "stream_buffer": 8, "batch_size": 5}
        given = {name: value for name, value in (usual | settings).items() if value is not None}
        source = training_steps(open_run(read_given(None, given | {"data": data})[0]), writes=False)

        def steps(first, last):
            made = itertools.takewhile(bool, map(source.step, range(first, last + 1)))
            return [numbers(tree.paths[0] for tree in step.trees) for step in made]

        return SimpleNamespace(source=source, steps=steps)

    return stream


def flat(steps):
    return [number for step in steps for number in step]


@pytest.mark.parametrize("part", ["[:7]", "[18:27]", "[22:]", "[-3:]", "[:25%]", "[45%:-10%]", "[:999]"])
def test_a_slice_has_the_rows_that_datasets_gives(kept, shards, part):
    (asked,) = datasets.ReadInstruction.from_spec(f"train{part}").to_absolute({"train": 50})
    assert kept(shards, dataset_split=f"train{part}") == list(range(asked.from_, asked.to))


def test_max_samples_counts_each_source_and_reads_no_further(kept, shards, tmp_path):
    (tmp_path / "part-2.jsonl").write_text("not json")
    assert kept([shards, {"path": shards, "max_samples": 2}], max_samples=22) == [*range(22), 0, 1]
    assert kept(shards, max_samples=3, dataset_split="train[19:]") == [19, 20, 21]
    assert kept(map(row, itertools.count()), max_samples=4) == [0, 1, 2, 3]
    for part, cause in (("[5:5]", "has no rows"), ("[a]", "not a slice")):
        with pytest.raises(InputError, match=cause):
            kept(shards, dataset_split=f"train{part}")


def test_each_lap_has_each_row_once_in_an_order_that_the_seed_fixes(stream, shards):
    seen = flat(stream(shards).steps(1, 20))
    assert sorted(seen[:50]) == sorted(seen[50:]) == list(range(50)) != seen[:50] != seen[50:]
    assert seen == flat(stream(shards).steps(1, 20)) != flat(stream(shards, seed=1).steps(1, 20))
    assert flat(stream(shards, shuffle=False).steps(1, 11)) == [*range(50), *range(5)]


@pytest.mark.parametrize("size", [{}, {"batch_size": None, "batch_tokens": 120}])
@pytest.mark.parametrize("kind", ["files", "generator", "mixed"])
def test_a_stream_goes_on_from_any_step(stream, shards, kind, size):
    def fresh():
        endless = map(row, itertools.count(100))
        mixed = [{"path": shards, "weight": 3}, {"path": endless, "weight": 1}]
        return stream({"files": shards, "generator": endless, "mixed": mixed}[kind], **size)

    whole, expected, states = fresh(), [], {}
    for number in range(1, 17):
        expected += whole.steps(number, number)
        states[number - 1] = json.loads(json.dumps(whole.source.state(number - 1)))  # with a later step made already
    for done in (1, 2, 8, 11):
        resumed = fresh()
        resumed.source.restore(done, states[done])
        assert resumed.steps(done + 1, 16) == expected[done:]
    if kind == "mixed":
        assert Counter(number >= 100 for number in flat(expected)[:40]) == {False: 30, True: 10}


def test_a_step_of_tokens_is_as_full_as_it_can_be(stream, shards):
    source = stream(shards, batch_size=None, batch_tokens=120).source
    sizes = [[tree.size for tree in source.step(number).trees] for number in range(1, 9)]
    assert all(sum(step) <= 120 < sum(step) + following[0] for step, following in itertools.pairwise(sizes))


def test_changed_rows_are_not_resumed_on(stream, shards, tmp_path):
    first = stream(shards, shuffle=False)
    first.steps(1, 7)
    write_jsonl(tmp_path / "part-2.jsonl", list(map(row, range(26, 50))))
    with pytest.raises(InputError, match="no longer has the rows"):
        stream(shards, shuffle=False).source.restore(7, first.source.state(7))


def test_an_endless_stream_is_read_no_further_than_needed_and_not_kept(stream, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path))
    counter = itertools.count()
    endless = stream((row(number) | {"notes": "x" * 1000} for number in counter), stream_buffer=50, batch_size=50)
    tracemalloc.start()
    endless.steps(1, 5)
    early = tracemalloc.get_traced_memory()[0]
    endless.steps(6, 25)
    grown = tracemalloc.get_traced_memory()[0] - early
    tracemalloc.stop()
    assert grown < 400_000  # the rows of those steps take over 1 MB
    assert next(counter) <= 26 * 50 and not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.parametrize("rows", [sft_rows(12), pair_rows(12), [{"text": "the red cat sleeps " * 9}] * 6])
def test_a_stream_trains_as_the_whole_data_set_does(tiny_llama, tmp_path, rows):
    shared = {"model": tiny_llama, "shuffle": False, "batch_size": 2, "max_steps": 3, "max_length": 48, "lr": 1e-2}
    shared |= {"precision": "fp32"}
    truetune.train(**shared, data=rows, output_dir=tmp_path / "whole")
    truetune.train(**shared, data=iter(rows), streaming=True, output_dir=tmp_path / "stream")
    whole, streamed = ([line["loss"] for line in step_lines(tmp_path / name)] for name in ("whole", "stream"))
    assert streamed == pytest.approx(whole, rel=1e-4)


def test_a_bad_row_costs_no_steps_and_two_workers_go_on_with_the_same_ones(tiny_llama, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [*map(row, range(10)), {"prompt": "cat"}, *map(row, range(10, 20))])
    shared = {"model": tiny_llama, "data": data, "streaming": True, "stream_buffer": 4, "batch_size": 4, "max_steps": 6}
    shared |= {"lr": 1e-2, "precision": "fp32", "device": "cpu"}
    truetune.train(**shared, bad_rows="skip", output_dir=tmp_path / "straight")
    with pytest.raises(InputError, match=r"rows.jsonl line 11.*are saved"):
        truetune.train(**shared, output_dir=tmp_path / "run")
    before = step_lines(tmp_path / "run")
    train_on(2, **shared, bad_rows="skip", output_dir=tmp_path / "run")
    lines, straight = step_lines(tmp_path / "run"), step_lines(tmp_path / "straight")
    assert len(before) == 2 and lines[:2] == before
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in straight], rel=1e-4)
    assert [(line["dropped_rows"], line["epoch"]) for line in lines] == [(0, 0)] * 2 + [(1, 0)] * 3 + [(1, 1)]
    assert [entry["line"] for entry in read_jsonl(tmp_path / "run/skipped_rows.jsonl")] == [11]


def test_a_stream_that_ends_early_is_still_evaluated_and_saved(tiny_llama, tmp_path, capsys):
    shared = {"model": tiny_llama, "streaming": True, "batch_size": 4, "max_steps": 9, "output_dir": tmp_path}
    result = truetune.train(**shared, data=iter(sft_rows(10)), eval_data=sft_rows(2), save_steps=100)
    assert (result.steps, result.eval["step"]) == (3, 3) and (tmp_path / "checkpoints/step-3").is_dir()
    assert "ended after step 3 of 9" in capsys.readouterr().err
    with pytest.raises(InputError, match="same rows again"):
        truetune.train(tmp_path / "run.yaml")


def test_plan_and_inspect_read_the_first_rows(tiny_llama):
    def endless(**settings):
        return {
            "model": tiny_llama,
            "data": map(row, itertools.count()),
            "streaming": True,
            "stream_buffer": 9,
        } | settings

    plan = truetune.plan(**endless(max_steps=70))
    assert plan.steps == 70 and "first rows" in dict(plan.lines())["stream"]
    assert len(list(truetune.inspect(**endless()).records())) == 9
    with pytest.raises(InputError, match="Set --max_steps"):
        truetune.plan(**endless())
    with pytest.raises(InputError, match="generator cannot be copied"):
        truetune.train(**endless(max_steps=1, nproc=2, device="cpu"))


def hub_contents():
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, range(30)))), table, row_group_size=10)
    parts = range(30), range(30, 40), range(40, 999)
    lines = ["".join(json.dumps(row(number)) + "\n" for number in part).encode() for part in parts]
    files = {"train-0.jsonl": lines[0], "train-1.jsonl.gz": gzip.compress(lines[1]), "train-2.jsonl": lines[2]}
    return files | {"test.parquet": table.getvalue()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, commit = self.server.files, "a" * 40
        if self.path.startswith("/api/"):
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
            listing = tree if "/tree/" in self.path else {"id": "local/rows", "sha": commit}
            return self.reply(200, json.dumps(listing).encode(), {})
        content = files[name := self.path.rpartition("/")[2]]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.server.sent[name] += last + 1 - first
            return self.reply(206, content[first : last + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(name)
            self.server.together.wait(20)
        return self.reply(200, content, headers)

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.downloads = hub_contents(), Counter(), []
        server.together = threading.Barrier(1)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(readers, "REMOTE_BLOCK_BYTES", 200_000)
        yield server
        server.shutdown()


def test_a_hub_dataset_streams_with_no_download(hub, stream, monkeypatch):
    hub.files["train-2.jsonl"] *= 300  # far more than a reader looks at to tell the format
    streamed = stream("local/rows", shuffle=False)
    assert flat(streamed.steps(1, 10)) == list(range(50))
    streamed.source._stream.close()
    monkeypatch.setattr(readers, "REMOTE_BLOCK_BYTES", 500)
    table = stream("hf://datasets/local/rows/test.parquet", shuffle=False, dataset_split="train[50%:]")
    assert flat(table.steps(1, 3)) == list(range(15, 30))
    table.source._stream.close()
    assert not hub.downloads and hub.sent["train-2.jsonl"] < len(hub.files["train-2.jsonl"]) / 2


def test_only_the_files_that_are_needed_are_downloaded(hub, kept):
    assert kept("local/rows", dataset_split="train[32:35]") == [32, 33, 34]
    assert kept("hf://datasets/local/rows/*.gz") == list(range(30, 40))
    assert hub.downloads == ["train-1.jsonl.gz"]


def test_a_download_states_its_size_checks_the_disk_and_runs_in_parallel(hub, kept, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(InputError, match=r"takes \d+ kB.*--streaming"):
            kept("local/rows")
    assert not hub.downloads
    hub.together = threading.Barrier(3)  # no file is sent until all are asked for
    assert kept("local/rows") == list(range(999))
    size = sum(len(hub.files[name]) for name in hub.downloads)
    assert f"Downloading {size / 1000:.0f} kB of local/rows" in capsys.readouterr().err


def test_a_stream_cannot_be_scored_beforehand(tiny_llama, tmp_path):
    settings = {"model": tiny_llama, "data": write_jsonl(tmp_path / "pairs.jsonl", pair_rows(4)), "max_steps": 2}
    assert "reference model" in truetune.plan(**settings, streaming=True).parts
    for more in ({}, {"streaming": True, "lora_r": 2}):
        assert "reference model" not in truetune.plan(**settings, **more).parts
    with pytest.raises(truetune.InputError, match="streaming and teacher_top_k"):
        truetune.plan(**settings, streaming=True, teacher_model=tiny_llama, teacher_top_k=4)


def test_a_new_file_is_not_resumed_on(stream, shards, tmp_path):
    (first := stream(shards)).steps(1, 1)
    write_jsonl(tmp_path / "part-9.jsonl", [row(99)])
    with pytest.raises(InputError, match="no longer has the files"):
        stream(shards).source.restore(1, first.source.state(1))
