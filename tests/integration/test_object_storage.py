"""Runs in a real S3 server. A fresh machine is an empty cache."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

import truetune
from tests.helpers.s3_server import KEY, SECRET, S3Server
from tests.helpers.tiny import sft_rows, write_jsonl
from tests.integration.test_resume import assert_same_bits
from truetune import storage, urls
from truetune.cli.main import main
from truetune.data.sources.formats import readers
from truetune.inference.serving.server import Server
from truetune.runs import remote
from truetune.runs.folder import RunFolder
from truetune.storage import lease, objects, records
from truetune.storage.waiting import Patience

SIZES = {"batch_size": 2, "learning_rate": 1e-2, "sample_max_new_tokens": 1, "fast_paths": False, "save_steps": 1}
JOB = {"model": "s3://runs/base", "data": "s3://runs/data/*.jsonl", **SIZES}


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    with S3Server(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        patch.setattr("s3fs.S3FileSystem.retries", 2)  # its own would only lengthen each outage
        server.rows = write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", sft_rows(8))
        server.client().put(f"{tiny_llama}/", "runs/base/", recursive=True)
        server.client().put(server.rows, "runs/data/rows.jsonl")
        server.client().pipe("runs/data/other.csv", b"not,named\n")
        yield server


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path_factory, monkeypatch):
    def start():
        monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path_factory.mktemp("machine")))

    start()
    return start


@pytest.fixture(scope="module")
def unbroken(server, tiny_llama, tmp_path_factory):
    return truetune.train(
        model=tiny_llama, data=server.rows, output_dir=tmp_path_factory.mktemp("run"), **SIZES
    ).output_dir


def downloaded(server, name, folder):
    server.client().get(f"runs/{name}/", f"{folder}/", recursive=True)
    return folder


def committed(server, name):
    return [Path(key).parent.name for key in server.client().glob(f"runs/{name}/checkpoints/*/progress.json")]


def fail_at(step):
    def callback(line):
        if line["step"] == step:
            raise KeyError("the test ends the run here")

    return callback


def test_an_adapter_resumes_from_its_url_alone_and_every_command_takes_that(
    server, fresh_machine, tmp_path, capsys, monkeypatch
):
    with pytest.raises(KeyError):
        truetune.train(**JOB, lora_r=2, output_dir="s3://runs/lora", callbacks=fail_at(3))
    assert committed(server, "lora") == ["step-1", "step-2"]
    fresh_machine()
    assert main(["train", "s3://runs/lora"]) == 0
    said = capsys.readouterr()
    assert "Resuming after step 2" in said.err and "truetune chat s3://runs/lora" in said.out
    stored = downloaded(server, "lora", tmp_path / "stored")
    assert_same_bits(stored, truetune.train(**JOB, lora_r=2, output_dir=tmp_path / "local").output_dir)
    assert json.loads((stored / "adapter_config.json").read_text())["base_model_name_or_path"] == "s3://runs/base"
    for file in filter(Path.is_file, stored.rglob("*")):
        assert not any(word.encode() in file.read_bytes() for word in (KEY, SECRET, "/storage/s3/")), file

    for command in ("inspect s3://runs/lora", "plan s3://runs/lora/run.yaml"):
        fresh_machine()
        assert main(command.split()) == 0, command
        assert not list(urls.copies_dir().rglob("*.safetensors")) + list(urls.copies_dir().rglob("*.csv"))
    for command in (
        "chat s3://runs/lora --prompt cat --max_new_tokens 1",
        "eval s3://runs/lora/checkpoints/step-2",
        "compare s3://runs/base s3://runs/lora --data s3://runs/data/rows.jsonl",
        "export s3://runs/lora --to s3://runs/merged",
        f"generate --model s3://runs/merged --data {server.rows} --max_completion_length 1 "
        f"--output_file {tmp_path}/answers.jsonl",
    ):
        fresh_machine()
        assert main(command.split()) == 0, capsys.readouterr().err
    assert main("export s3://runs/lora --to s3://runs/merged".split()) == 2

    serve = Server.run

    def serve_for_verify(serving, listener):
        thread = threading.Thread(target=serve, args=(serving, listener))
        thread.start()
        try:
            fresh_machine()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            assert main(f"verify s3://runs/lora --url {url} --prompts 1 --max_new_tokens 4".split()) == 0
        finally:
            serving.http.should_exit = True
            thread.join()

    monkeypatch.setattr(Server, "run", serve_for_verify)
    fresh_machine()
    assert main("serve s3://runs/lora --port 0".split()) == 0
    assert "Serving s3://runs/lora at" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["rank-0.tensors", pytest.param("progress.json", marks=pytest.mark.on_request)])
def test_training_goes_on_through_an_outage_in_the_middle_of_a_save(server, unbroken, tmp_path, file):
    name = f"outage-{file}"
    server.relay.cut_at = f"PUT /runs/{name}/checkpoints/step-2/{file}".encode()
    during = []

    def watch(line):
        while line["step"] == 3 and not server.relay.down:
            time.sleep(0.01)
        if line["step"] == 4:
            during.append(committed(server, name))
            threading.Timer(1, setattr, (server.relay, "down", False)).start()

    result = truetune.train(**JOB, output_dir=f"s3://runs/{name}", callbacks=watch)
    assert during[0] == ["step-1"] and committed(server, name) == ["step-1", "step-2", "step-3", "step-4"]
    assert "storage_outage" in [notice.code for notice in RunFolder(result.output_dir).state().notices]
    assert_same_bits(downloaded(server, name, tmp_path), unbroken)
    assert [path.parent.name for path in result.output_dir.rglob("*.tensors")] == ["step-4"]


def test_what_an_outage_outlasts_is_sent_by_the_same_command(server, unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(remote, "SECONDS_OF_OUTAGE", 0.1)
    server.relay.cut_at = b"PUT /runs/long/checkpoints/step-2/rank-0.tensors"
    try:
        with pytest.raises(truetune.RunError, match="same command on this machine sends it"):
            truetune.train(**JOB, output_dir="s3://runs/long")
    finally:
        server.relay.down = False
    assert committed(server, "long") == ["step-1"]
    monkeypatch.setattr(remote, "SECONDS_OF_OUTAGE", 60)
    truetune.train(**JOB, output_dir="s3://runs/long")
    assert "Resuming after step 4" in capsys.readouterr().err
    assert_same_bits(downloaded(server, "long", tmp_path), unbroken)


def test_reading_a_part_of_a_run_loses_nothing_that_is_yet_to_be_sent(tmp_path):
    url = f"file://{tmp_path}/run"
    run = Path(urls.as_local(url))
    held = lease.Lease(run, None)
    records.note_writer(run, held.holder.token)
    (run / "checkpoints/step-1").mkdir(parents=True)
    log = run / "rollouts.jsonl"
    log.write_text("sent")
    storage.publish(log)
    log.write_text("sent, and more")
    (run / "checkpoints/step-1/progress.json").write_text("{}")
    storage.fetch(f"{url}/rollouts.jsonl")
    storage.fetch(f"{url}/checkpoints")
    assert log.read_text() == "sent, and more" and (run / "checkpoints/step-1/progress.json").exists()

    held.release()
    (tmp_path / "run/.writers/000002").write_text('{"format_version": 1, "number": 2, "token": "of another machine"}')
    storage.fetch(f"{url}/rollouts.jsonl")
    assert log.read_text() == "sent"


def test_of_writers_that_start_together_one_gets_the_run(server, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 6)

    def start(_):
        try:
            return lease.Lease(Path(urls.as_local("s3://runs/race")), None)
        except truetune.InputError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(start, range(6)))
    with pytest.raises(truetune.InputError, match=r"Another run.* is using s3://runs/race"):
        truetune.train(**JOB, output_dir="s3://runs/race")
    winner.release()
    assert not objects.create(Path(urls.as_local("s3://runs/ready")), b"again")


def test_a_writer_that_is_replaced_writes_no_more(server, monkeypatch):
    monkeypatch.setenv("TRUETUNE_JOB", "one launch")
    successors = []

    def take_over(line):
        if line["step"] == 2:
            while not committed(server, "taken"):
                time.sleep(0.01)
            monkeypatch.setenv("TRUETUNE_ATTEMPT", "1")
            successors.append(lease.Lease(Path(urls.as_local("s3://runs/taken")), None))

    with pytest.raises(truetune.RunError, match="has taken over s3://runs/taken"):
        truetune.train(**JOB, output_dir="s3://runs/taken", callbacks=take_over)
    successors[0].release()
    assert committed(server, "taken") == ["step-1"]
    assert json.loads(server.client().cat("runs/taken/state.json"))["status"] == "running"


@pytest.mark.parametrize("write", ["new", "replacing", "replacing in parts", "in a folder"])
def test_a_write_that_outlasts_its_lease_does_not_land_on_the_successors(server, write, tmp_path, monkeypatch):
    """The takeover, and the successor's write, come after the first writer has last looked at its lease."""
    folder = RunFolder(f"file://{tmp_path}/run" if write == "in a folder" else f"s3://runs/late/{write}")
    file = folder.path / "progress.json"
    file.parent.mkdir(parents=True)
    monkeypatch.setattr(objects, "_ONE_REQUEST_BYTES", 1 if "parts" in write else 1 << 20)
    first = lease.Lease(folder.path, None)
    uploads = remote.Uploads(folder, first.holder)
    for content in ("one", "second") if "replacing" in write else ():
        file.write_text(content)
        uploads.send([file])
        assert objects.read(file) == content.encode()
    first.release()

    def check_and_be_overtaken():
        del uploads._check_held
        uploads._check_held()
        with monkeypatch.context() as patch:
            patch.setattr(storage.copies, "pull", lambda *_: None)  # the successor has a copy of its own
            patch.setattr(remote.Uploads, "send_run", lambda _: None)
            with remote.leased(RunFolder(folder.path)):
                objects.write(file, b"the successor's")

    uploads._check_held = check_and_be_overtaken
    file.write_text("too late")
    with pytest.raises(truetune.RunError, match="has taken over"):
        uploads.send([file])
    uploads.close()
    assert objects.read(file) == b"the successor's"


@pytest.mark.on_request
def test_the_store_decides_and_not_the_local_copy(server, unbroken, fresh_machine, tmp_path, capsys):
    truetune.train(**JOB | {"learning_rate": 1.0}, output_dir="s3://runs/again")
    server.client().rm("runs/again", recursive=True)
    with pytest.raises(KeyError):
        truetune.train(**JOB, output_dir="s3://runs/again", callbacks=fail_at(3))
    key = "runs/again/checkpoints/step-2/rank-0.tensors"
    server.client().pipe(key, server.client().cat(key)[:-4] + b"\1\2\3\4")
    truetune.train("s3://runs/again")
    assert "set aside" in capsys.readouterr().err
    assert_same_bits(downloaded(server, "again", tmp_path), unbroken)
    assert len(list(tmp_path.glob("checkpoints/damaged-step-2-*/rank-0.tensors"))) == 1


@pytest.mark.on_request
def test_an_extension_keeps_the_result_that_an_adapter_was_trained_on(server, fresh_machine):
    truetune.train(**JOB, max_steps=1, output_dir="s3://runs/first")
    truetune.train(**JOB | {"model": "s3://runs/first"}, max_steps=1, lora_r=2, output_dir="s3://runs/second")
    before = truetune.evaluate("s3://runs/second")
    fresh_machine()
    assert truetune.train("s3://runs/first", max_steps=2).settings.output_dir == "s3://runs/first"
    fresh_machine()
    assert truetune.evaluate("s3://runs/second") == before


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_stream_is_read_in_place_and_through_an_outage(server, tiny_llama, tmp_path, monkeypatch, suffix):
    rows = tmp_path / f"rows.{suffix}"
    write_jsonl(rows, sft_rows(40))
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(sft_rows(40)), rows, row_group_size=8)
    server.client().put(str(rows), f"runs/stream/{rows.name}")
    monkeypatch.setattr(readers, "REMOTE_BLOCK_BYTES", 512)
    monkeypatch.setattr(Patience, "pause", lambda *_: setattr(server.relay, "down", False))
    server.relay.cut_at = b"bytes=1024-"
    more = {"streaming": True, "max_steps": 2, "save_steps": 0}
    stored = truetune.train(**JOB | more | {"data": f"s3://runs/stream/*.{suffix}"}, output_dir=tmp_path / "stored")
    assert not list(urls.copies_dir().rglob(rows.name))
    assert "storage_outage" in [notice.code for notice in RunFolder(stored.output_dir).state().notices]
    local = truetune.train(model=tiny_llama, data=rows, **SIZES | more, output_dir=tmp_path / "local")
    assert_same_bits(stored.output_dir, local.output_dir)


def test_wrong_places_are_refused_and_left_as_they_are(server, monkeypatch):
    before = server.client().find("runs/base")
    for change, words in [
        ({"output_dir": "s3://runs/base"}, "s3://runs/base holds .* would overwrite"),
        ({"output_dir": "s3://no-such-bucket/run", "data": "s3://runs/none.jsonl"}, "s3://"),
        ({"data": "s3://runs/none.jsonl"}, "s3://runs/none.jsonl does not exist"),
        ({"model": "s3://runs/none"}, "s3://runs/none does not exist"),
    ]:
        with pytest.raises(truetune.TruetuneError, match=words):
            truetune.train(**JOB | {"output_dir": "s3://runs/refused"} | change)
    assert server.client().find("runs/base") == before and not objects.listing(RunFolder("s3://runs/refused").path)
    with server.outage(), pytest.raises(truetune.RunError, match=r"Cannot read s3://runs/other.*credentials"):
        storage.fetch("s3://runs/other")
