"""What version 0.1.0 wrote still opens, and a program written for it still runs.

The folders and figures come from that release itself: see tests/fixtures/released/write.py. Only public names are
used here, so that the package can change behind them.
"""

import io
import json
import os
import re
import shutil
import threading
import time
import warnings
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from tests.helpers.tiny import read_jsonl, step_lines, write_jsonl
from truetune import Chat
from truetune.cli.main import main
from truetune.console import printable, quiet_libraries
from truetune.settings import Settings, Source, build_settings, dump_settings, to_plain

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"
PLACEHOLDER = "__RELEASED__"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
FIGURES = json.loads((RELEASED / "figures.json").read_text())
RUNS = FIGURES["runs"]
ON_CPU = {"device": "cpu", "precision": "fp32"}
LOGIN = ("me", "a password for tests")
QUESTION = [{"role": "user", "content": "the red cat"}]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A copy of the released files, as the current folder."""
    root = shutil.copytree(RELEASED / "workspace", tmp_path / "workspace")
    for file in root.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml", ".md", ".html", ".txt"):
            file.write_bytes(file.read_bytes().replace(PLACEHOLDER.encode(), bytes(root)))
    monkeypatch.chdir(root)
    return root


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def plain_model(folder):
    if Path(folder, "adapter_config.json").exists():
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), folder).eval()
    return AutoModelForCausalLM.from_pretrained(folder).eval()


@torch.no_grad()
def logits(model, ids=tuple(range(3, 384, 13))):
    return model(input_ids=torch.tensor([ids])).logits[0]


def assert_attributes(kind, value):
    assert [name for name in SURFACE["attributes"][kind] if not hasattr(value, name)] == []


def assert_released_curve(folder, name):
    found = [{key: line[key] for key in ("step", "loss", "grad_norm")} for line in step_lines(folder)]
    assert found == [pytest.approx(line, rel=1e-4) for line in RUNS[name]["steps"]]


def run_command(capsys, *words):
    capsys.readouterr()
    status = 0
    with suppress(SystemExit):  # as argparse ends its help
        status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def spellings(name, value):
    dashed = name.replace("_", "-")
    return [[f"--{name}", value], [f"--{dashed}", value], [f"--{dashed}={value}"], [f"{name}={value}"]]


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_released_result(workspace, name):
    folder = workspace / f"runs/{name}-stopped"
    before = step_lines(folder)
    result = truetune.train(folder / "run.yaml", **{"fsdp": False, "nproc": 1} if name == "sharded" else {})
    assert len(before) == 2 and step_lines(folder)[:2] == before  # with their seconds, so they were not run again
    assert_released_curve(folder, name)
    found = weights(result.output_dir)
    assert {key: value.norm().item() for key, value in found.items()} == pytest.approx(RUNS[name]["norms"], rel=1e-4)
    torch.testing.assert_close(found, weights(f"runs/{name}-finished"), rtol=0, atol=1e-4)  # a step moves up to 1e-2


def test_a_column_that_the_release_did_not_read_stays_unread(workspace, capsys):
    """The release gave such rows the same tokens, and named the column in its summary."""
    write_jsonl("sft.jsonl", [row | {"reasoning": "the cat sings"} for row in read_jsonl("sft.jsonl")])
    shown = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m['content'] }}"
    template = Path("base/chat_template.jinja")
    template.write_text(template.read_text().replace("{{ m['content'] }}", shown))
    folder = Path("runs/lora-stopped")
    command = shutil.copy(folder / "run.yaml", "command.yaml")
    with pytest.raises(truetune.InputError, match="other tokens"):  # so the column does count now
        truetune.train(command)
    truetune.train(command, output_dir=shutil.copytree(folder, "by-hand"), columns="reasoning=")
    state = folder / "state.json"
    state.write_text(state.read_text().replace("(prompt, completion)", "(prompt, completion; not used: reasoning)"))
    for _ in range(2):  # the second time, the folder is of the present format
        status, _, said = run_command(capsys, "train", command)
        assert status == 0 and "began without its data's `reasoning` column" in said
        assert_released_curve(folder, "lora")


def test_a_corrected_reading_is_named_with_a_way_out_that_works(workspace):
    """The release trained an answer marked `"loss": false`, and so gave these rows the tokens of the plain ones."""
    rows = read_jsonl("sft.jsonl")
    rows[0]["completion"] = [{"role": "assistant", "content": rows[0]["completion"], "loss": False}]
    write_jsonl("sft.jsonl", rows)
    with pytest.raises(truetune.InputError, match=r"Version 0\.1\.0 .* likely cause") as refusal:
        truetune.train("runs/full-stopped/run.yaml")
    (checkpoint,) = re.findall(r'model="([^"]+)"', str(refusal.value))
    truetune.train("runs/full-stopped/run.yaml", model=checkpoint, output_dir="new", max_steps=1, learning_rate=0)
    torch.testing.assert_close(weights("new"), weights(f"{checkpoint}/model"))
    assert (logits(plain_model("new")) - logits(plain_model("base"))).abs().max() > 1e-3


def test_a_resumed_run_reads_its_stored_reference(workspace):
    file = workspace / "runs/dpo-stopped/reference.logprobs"
    stored = file.read_bytes()
    file.write_bytes(stored[:-96] + bytes(96))  # the 12 pairs' log-probs, or the last of them
    truetune.train("runs/dpo-stopped/run.yaml")
    assert step_lines(file.parent)[-1]["loss"] != pytest.approx(RUNS["dpo"]["steps"][-1]["loss"], rel=1e-2)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_opens_and_evaluates_as_released(workspace, name):
    folder, released = workspace / f"runs/{name}-finished", RUNS[name]
    metrics = read_jsonl(folder / "metrics.jsonl")
    result = truetune.train(folder / "run.yaml", **{"fsdp": False, "nproc": 1} if name == "sharded" else {})
    assert_attributes("train", result)
    assert (result.output_dir, result.steps, result.metrics, result.hub_url) == (folder, 5, metrics, None)
    assert result.loss == step_lines(folder)[-1]["loss"] and result.settings.batch_size == 4
    assert result.eval == (metrics[-1] if name == "full" else None)
    found = truetune.evaluate(model=folder, **released["evaluated_on"], **ON_CPU)
    expected = released["evaluation"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_exports_and_answers_as_plain_libraries_do(workspace, name):
    folder = f"runs/{name}-finished"
    result = truetune.export(folder, "merged", dtype="fp32")
    assert_attributes("export", result)
    assert_attributes("export.drift", result.drift)
    assert (result.path, result.dtype, result.url) == (Path("merged"), "fp32", None)
    assert "model.safetensors" in result.files and dict(result.lines()) and result.drift.kl < 1e-6
    merged = logits(plain_model("merged"))
    torch.testing.assert_close(merged, logits(plain_model(folder)), rtol=0, atol=1e-5)
    assert (merged - logits(plain_model("base"))).abs().max() > 1e-3
    assert Chat(folder, device="cpu").answer(QUESTION, max_new_tokens=6) == RUNS[name]["answer"]


@pytest.mark.parametrize("name", ["full", "lora", "sharded"])
def test_a_checkpoint_exports_and_evaluates_as_plain_transformers_does(workspace, name):
    truetune.export(f"runs/{name}-stopped/checkpoints/step-2", to="merged")
    found = truetune.evaluate(model="merged", data="held_out.jsonl", **ON_CPU)["eval_loss"]
    model, losses = plain_model("merged"), []
    for record in truetune.inspect(model="merged", data="held_out.jsonl").records():
        ids, trained = (torch.tensor(record["sequences"][0][key]) for key in ("input_ids", "trained"))
        each = torch.nn.functional.cross_entropy(logits(model, ids.tolist())[:-1], ids[1:], reduction="none")
        losses += each[trained[1:].bool()].tolist()
    assert found == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert (logits(model) - logits(plain_model("base"))).abs().max() > 1e-3


def test_inspect_plan_and_tokenize(workspace):
    inspection = truetune.inspect("runs/full-finished/run.yaml")
    assert_attributes("inspect", inspection)
    assert_attributes("inspect.summary", inspection.summary)
    assert {key: getattr(inspection.summary, key) for key in FIGURES["summary"]} == FIGURES["summary"]
    assert next(inspection.records()).items() >= FIGURES["first_record"].items()
    ((origin, (spans,)),) = inspection.examples(1)
    assert "sft.jsonl" in origin and [trained for _, trained in spans][:2] == [False, True]
    assert (inspection.objective, inspection.fault, inspection.problems()) == ("sft", None, [])
    assert sum(count for _, _, count in inspection.histogram) == 12 and dict(inspection.summary.lines())

    plan = truetune.plan("runs/full-finished/run.yaml")
    assert_attributes("plan", plan)
    assert {key: getattr(plan, key) for key in FIGURES["plan"]} == FIGURES["plan"]
    assert plan.fits and plan.peak == sum(plan.parts.values()) and dict(plan.lines())

    result = truetune.tokenize(model="base", data="text.jsonl", output_prefix="again")
    assert_attributes("tokenize", result)
    assert {key: getattr(result, key) for key in FIGURES["tokenize"]} == FIGURES["tokenize"] and dict(result.lines())
    for suffix in (".bin", ".idx"):
        assert Path(f"again{suffix}").read_bytes() == Path(f"corpus{suffix}").read_bytes()


def test_chat(workspace):
    chat, notices = Chat("runs/full-finished", device="cpu", trust_remote_code=False), []
    assert_attributes("Chat", chat)
    tokenizer = AutoTokenizer.from_pretrained("runs/full-finished")
    assert chat.encode(QUESTION) == tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    assert chat.has_template and chat.context_length == 512 and tokenizer.eos_token_id in chat.stop_token_ids
    with closing(chat.stream(QUESTION, max_new_tokens=6, temperature=0.0, top_p=1.0, notify=notices.append)) as pieces:
        assert "".join(pieces) == RUNS["full"]["answer"]
    with pytest.raises(truetune.InputError):
        chat.answer(QUESTION, top_p=2)


def test_errors_and_console(caplog):
    assert set(SURFACE["package"]) <= set(truetune.__all__)
    assert all(callable(getattr(truetune, name)) for name in SURFACE["package"])
    for error, status, bases in (
        (truetune.TruetuneError, 1, [Exception]),
        (truetune.InputError, 2, [truetune.TruetuneError, ValueError]),
        (truetune.RunError, 1, [truetune.TruetuneError, RuntimeError]),
        (truetune.Interrupted, 1, [truetune.RunError]),
    ):
        assert error.exit_status == status and all(issubclass(error, base) for base in bases)
    assert printable("a\x1b[0m\n\tb") == "a\\x1b[0m\n\tb"
    with mock.patch.dict(os.environ, TRUETUNE_DEBUG=""), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with quiet_libraries():
            warnings.warn("noise", stacklevel=1)
            transformers.utils.logging.get_logger("library").warning_advice("noise")
    assert not seen and not caplog.records


def test_settings_keep_their_names_defaults_and_values():
    now_open = dict.fromkeys(("compile", "load_in_4bit", "load_in_8bit"))  # the machine or the model settles these
    assert to_plain(Settings()).items() >= (SURFACE["defaults"] | now_open).items()
    for spelled, name in ({name: name for name in SURFACE["defaults"]} | SURFACE["aliases"]).items():
        sample = SURFACE["samples"][name]
        settings = build_settings(**sample["needs"], **{spelled: sample["typed"]})
        assert hasattr(settings, name) and to_plain(settings)[name] == sample["value"], spelled
        for choice in sample["choices"]:
            build_settings(**sample["needs"], **{spelled: choice})
    assert [build_settings(**{name: True}).precision for name in ("bf16", "fp16")] == ["bf16", "fp16"]


def test_a_settings_file_reads_and_writes(workspace):
    settings = build_settings("settings.yaml")
    assert isinstance(settings, Settings) and to_plain(settings).items() >= FIGURES["settings"].items()
    source = Source("sft.jsonl", weight=2.0, columns={"prompt": "q"})
    assert_attributes("Source", source)
    changed = build_settings(settings, data=[source], lr=0.5)
    assert (changed.data, changed.learning_rate, changed.lora_r) == ((source,), 0.5, 2)
    assert to_plain(Settings(seed=1), only_changed=True) == {"seed": 1}
    for only_changed in (False, True):
        Path("again.yaml").write_text(dump_settings(changed, only_changed=only_changed))
        assert build_settings("again.yaml") == changed


def test_every_setting_is_a_flag_in_every_spelling(capsys):
    for spelled, name in ({name: name for name in SURFACE["defaults"]} | SURFACE["aliases"]).items():
        sample = SURFACE["samples"][name]
        needs = [f"--{key}={value}" for key, value in sample["needs"].items()]
        for words in spellings(spelled, sample["typed"]):
            status, _, said = run_command(capsys, "plan", *needs, *words)
            assert status == 2 and re.search("(model|data) is missing", said), words  # the flag itself was taken


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_lists_its_flags(capsys, command):
    released = SURFACE["commands"][command]
    status, shown, _ = run_command(capsys, command, "--help")
    listed = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", shown)}
    assert status == 0 and listed >= {*released["flags"], *(SURFACE["defaults"] if released["settings"] else ())}
    assert command in run_command(capsys, "--help")[1]


def test_the_commands_that_take_settings(workspace, capsys):
    flags = "--lr=0.01 --lora-rank 2 output_dir=mine --no-packing --shuffle --tf32 false --bf16 false".split()
    flags += "--sample_prompts red blue --sample-prompts green".split()
    assert run_command(capsys, "train", "settings.yaml", *flags)[0] == 0
    saved = build_settings("mine/run.yaml")
    assert (saved.packing, saved.shuffle, saved.tf32, saved.sample_prompts) == (
        False,
        True,
        False,
        ("red", "blue", "green"),
    )
    assert step_lines("mine")[0]["loss"] == pytest.approx(RUNS["lora"]["steps"][0]["loss"], rel=1e-4)

    shown = run_command(capsys, "eval", "settings.yaml", "--model", "runs/lora-finished", "data=held_out.jsonl")[1]
    assert json.loads(shown)["eval_loss"] == pytest.approx(RUNS["lora"]["evaluation"]["eval_loss"], rel=1e-4)
    for flag in ("--json", "--json=true", "json=true"):
        shown = run_command(capsys, "inspect", "settings.yaml", flag)[1]
        assert json.loads(shown.splitlines()[0]).items() >= FIGURES["first_record"].items()
    for words in spellings("examples", "2"):
        assert run_command(capsys, "inspect", "settings.yaml", *words)[1].count("--- ") == 2
    assert run_command(capsys, "plan", "--gpu", "h100", "settings.yaml")[0] == 0
    assert run_command(capsys, "tokenize", "model=base", "--data", "text.jsonl", "--output-prefix", "again")[0] == 0
    assert Path("again.bin").read_bytes() == Path("corpus.bin").read_bytes()
    assert run_command(capsys, "--version")[1].split() == ["truetune", truetune.__version__]


@pytest.mark.parametrize("style", range(4))
def test_the_flags_of_chat_and_export(workspace, capsys, style):
    def flags(**values):
        return [word for name, value in values.items() for word in spellings(name, value)[style]]

    chat = flags(prompt="the red cat", max_new_tokens=6, temperature=0, top_p=0.5, seed=1, device="cpu", system="")
    status, shown, _ = run_command(capsys, "chat", "runs/lora-finished", *chat, *flags(trust_remote_code="no"))
    assert status == 0 and shown.strip() == printable(RUNS["lora"]["answer"]).strip()
    switches = flags(dequantize="false", push_to_hub="off", hub_private_repo="true", trust_remote_code="0")
    export = flags(to="merged", format="merged", dtype="bf16")
    assert run_command(capsys, "export", "runs/lora-finished", *export, *switches)[0] == 0
    assert {value.dtype for value in weights("merged").values()} == {torch.bfloat16}
    for name, value in {"converter": "llama.cpp", "hub_model_id": "owner/name"}.items():
        status, _, said = run_command(capsys, "export", "runs/lora-finished", "--to", "other", *flags(**{name: value}))
        assert status == 2 and f"{name} has no effect" in said


def test_export_takes_its_options_and_writes_gguf(workspace):
    gguf = pytest.importorskip("gguf")
    result = truetune.export(run_dir="runs/lora-finished", **SURFACE["export_options"] | {"to": "to", "format": "gguf"})
    (file,) = result.path.glob("*.gguf")
    assert "token_embd.weight" in {tensor.name for tensor in gguf.GGUFReader(file).tensors}


def test_a_queued_job_trains_from_its_settings(workspace):
    jobs = {json.loads(file.read_text())["output_dir"]: file for file in workspace.glob(".truetune-ui/jobs/*/job.json")}
    assert main(["train", str(jobs["runs/web-waiting"].with_name("settings.yaml"))]) == 0
    assert_released_curve("runs/web-waiting", "lora")


@pytest.fixture
def address(workspace, monkeypatch):
    """`truetune ui` in a thread, on a free loopback port."""
    pytest.importorskip("gradio")
    import uvicorn

    servers, run = [], uvicorn.Server.run
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, *a, **k: (servers.append(self), run(self, *a, **k)))
    monkeypatch.setenv("TRUETUNE_UI_PASSWORD", LOGIN[1])
    flags = f"workspace={workspace}", *"--allow base --host 127.0.0.1 --port=0 --hostname localhost --open no".split()
    thread = threading.Thread(target=main, args=(["ui", *flags],), daemon=True)
    with mock.patch.dict(os.environ):
        thread.start()
        while not (servers and servers[0].started):
            assert thread.is_alive()
            time.sleep(0.05)
        yield f"http://127.0.0.1:{servers[0].servers[0].sockets[0].getsockname()[1]}"
        servers[0].should_exit = True
        thread.join(30)


def test_the_web_page_reads_its_queue_and_keeps_its_routes(address):
    import httpx
    from gradio_client import Client

    with closing(Client(address, httpx_kwargs={"auth": LOGIN}, analytics_enabled=False, verbose=False)) as client:
        routes = client.view_api(return_format="dict")["named_endpoints"]
        for route, names in SURFACE["routes"].items():
            assert [parameter["parameter_name"] for parameter in routes[route]["parameters"]][: len(names)] == names
        found = {run: client.predict(run=run, api_name="/status") for run in FIGURES["statuses"]}
        assert {run: status["status"] for run, status in found.items()} == FIGURES["statuses"]
        loss = step_lines("runs/web-finished")[-1]["loss"]
        expected = {"step": 5, "total_steps": 5, "loss": loss, "eval_loss": None, "error": None}
        assert found["runs/web-finished"].items() >= expected.items()
        assert "max_length" in found["runs/web-failed"]["error"]
        assert client.predict(run="runs/web-waiting", api_name="/stop") == "stopped"
        with pytest.raises(Exception, match="nothing to resume"):
            client.predict(run="runs/web-finished", api_name="/resume")
        taken = {"model": "base", "data": "sft.jsonl", "output_dir": "runs/web-finished"}
        with pytest.raises(Exception, match="exists already"):
            client.predict(settings=taken, api_name="/train")
    download = httpx.get(f"{address}/download/runs/web-finished", auth=LOGIN, trust_env=False)
    assert "web-finished/adapter_model.safetensors" in zipfile.ZipFile(io.BytesIO(download.content)).namelist()
