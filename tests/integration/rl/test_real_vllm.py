"""Against a real vLLM server, which takes minutes to start.

TRUETUNE_VLLM_PYTHON names the Python of an environment that has vLLM. The tests share their servers, in this order.
"""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
import torch

import truetune
from tests.helpers.local_servers import free_port
from tests.helpers.oracle import ONE_SGD_STEP, load
from tests.helpers.rollouts import PROMPTS, SMALL, divisible, rollouts
from tests.helpers.tiny import make_tokenizer, save_model, sft_rows, step_lines
from tests.helpers.vllm_stand_in import StandIn, serving
from tests.integration.rl import test_agents
from tests.integration.rl.test_staleness import token_log_probs
from truetune.core.prompting import Prompting
from truetune.data.row_encoder import RowEncoder
from truetune.endpoint import Endpoint, EndpointError
from truetune.inference.serving.reader import RequestReader
from truetune.rl.rollouts.vllm_api import VLLMApi

pytestmark = pytest.mark.on_request

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05, "tie_word_embeddings": False}
RUN = SMALL | {"data": PROMPTS, "reward_funcs": divisible, "batch_size": 2, "max_completion_length": 8, "max_steps": 4}
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",  # without it, vLLM opens a socket to an outside address to learn its own
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), **SIZES)


@pytest.fixture(scope="module")
def urls(model, tmp_path_factory):
    """Two servers, which start side by side, as the manual starts them."""
    python = os.environ.get("TRUETUNE_VLLM_PYTHON") or pytest.skip("needs TRUETUNE_VLLM_PYTHON")
    logs = tmp_path_factory.mktemp("vllm")
    lora = ["--enable-lora", "--max-loras", "2", "--max-lora-rank", "8"]
    with (
        started(python, model, lora, "VLLM_ALLOW_RUNTIME_LORA_UPDATING", logs / "lora.log") as wait_for_lora,
        started(python, model, [], "VLLM_SERVER_DEV_MODE", logs / "whole.log") as wait_for_whole,
    ):
        yield {"lora": wait_for_lora(), "whole": wait_for_whole()}


@pytest.fixture
def url(urls):
    return urls["whole"]


@pytest.fixture
def lora_url(urls):
    return urls["lora"]


@contextmanager
def started(python, model, flags, variable, log):
    port = free_port()
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enforce-eager", "--kv-cache-memory-bytes", "100000000", *flags]
    environment = os.environ | ENVIRONMENT | {variable: "1"}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, process_group=0)

    def wait():
        server = Endpoint(f"http://127.0.0.1:{port}", "url", retries=0)
        deadline = time.monotonic() + 1200
        while not is_up(server):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")[-5000:]
            time.sleep(1)
        return server.root

    try:
        yield wait
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_up(server):
    with suppress(EndpointError):
        return server.models()
    return False


def train(model, url, folder, **settings):
    truetune.train(model=model, vllm_server_base_url=url, output_dir=folder, **RUN | settings)


def test_a_teacher(model, url, tmp_path):
    student = save_model(tmp_path / "student", seed=1)
    run = ONE_SGD_STEP | {"model": student, "data": sft_rows(5), "max_length": 128}
    truetune.train(**run, teacher_base_url=url, output_dir=tmp_path / "served")
    truetune.train(**run, teacher_model=model, teacher_top_k=20, output_dir=tmp_path / "loaded")
    (served,), (loaded,) = step_lines(tmp_path / "served"), step_lines(tmp_path / "loaded")
    assert served["loss"] == pytest.approx(loaded["loss"], rel=0.03)  # the server rounds to 16 bits
    with pytest.raises(truetune.InputError, match="--max-logprobs 21"):
        truetune.train(**run, teacher_base_url=url, teacher_top_k=21, output_dir=tmp_path / "refused")


def test_an_agents_schema_and_log_probs(url):
    reader = RequestReader(RowEncoder(Prompting(make_tokenizer(), is_chat=True)), [2], 200)
    schema = {"properties": {"legs": {"enum": [2, 4]}}, "required": ["legs"], "additionalProperties": False}
    body = {"messages": [{"role": "user", "content": "bird"}], "logprobs": True, "top_logprobs": 2, "seed": 0}
    asked = reader.chat(body | {"guided_json": schema | {"type": "object"}})
    server = VLLMApi(url, 600)
    (completion,) = server.complete(server.base, asked.prompts[0], asked.sampling, frozenset([2]))
    assert json.loads(make_tokenizer().decode(completion.text_ids))["legs"] in (2, 4)
    assert 0 < len(completion.forced) < len(completion.ids) == len(completion.scores)


def test_lora(model, lora_url, tmp_path):
    train(model, lora_url, tmp_path, lora_r=4, top_k=50)
    assert len(step_lines(tmp_path)) == 4
    assert len(Endpoint(lora_url, "url").models()) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"lora_r": 24}, "--max-lora-rank 32$"),
        ({}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_a_wrong_start_is_explained(model, lora_url, tmp_path, settings, message):
    with pytest.raises(truetune.TruetuneError, match=message):
        train(model, lora_url, tmp_path, **settings)


def test_all_weights(model, url, tmp_path):
    train(model, url, tmp_path, learning_rate=0.3)
    assert len(step_lines(tmp_path)) == 4


@pytest.mark.parametrize("max_staleness", [0, 2])
@pytest.mark.parametrize("server", ["stand-in", "lora", "whole"])
def test_an_agent(model, request, tmp_path, server, max_staleness):
    """It makes every kind of call. The stand-in has to pass the same checks."""
    settings = test_agents.RUN | {"agent": test_agents.busy, "max_staleness": max_staleness, "max_steps": 4}
    settings |= {"batch_size": 1, "learning_rate": 0.3, "eval_data": [{"animal": "river"}]}
    if server == "lora":
        settings |= {"lora_r": 4, "learning_rate": 3.0}
    with serving(StandIn(model)) as url:
        if server != "stand-in":
            url = request.getfixturevalue("urls")[server]
        result = truetune.train(model=model, vllm_server_base_url=url, output_dir=tmp_path, **settings)
    lines, logged, start = step_lines(tmp_path), rollouts(tmp_path), load(model)
    assert [(line["agent_calls"], line["agent_failures"]) for line in lines] == [(11, 0)] * 4
    assert [line["staleness"] <= max_staleness for line in lines] == [True] * 4
    assert result.eval["eval_agent_failures"] == 0

    def distance_from_start(step):
        free = [call for line in logged if line["step"] == step for call in line["calls"][:-1]]
        gaps = [token_log_probs(start, call) - torch.tensor(call["log_probs"]) for call in free]
        return torch.cat(gaps).abs().mean().item()

    assert distance_from_start(1) < 0.02 < 0.3 < distance_from_start(4)  # the server rounds to 16 bits
    assert max_staleness or max(line["logprob_gap"] for line in lines) < 0.2  # most of it is the grammar's
    for line in logged:
        first, second, *_, streamed, constrained = line["calls"]
        kept = first["prompt_ids"] + first["completion_ids"][:-1]
        assert second["prompt_ids"][: len(kept)] == kept
        assert not set("aeiourst") & set(make_tokenizer().decode(streamed["completion_ids"][:-1]))
        assert make_tokenizer().decode(constrained["completion_ids"], skip_special_tokens=True) in ("#%&1", "#%&2")
        # The grammar's mask comes before even the raw log-probs.
        assert constrained["forced"] and all(constrained["log_probs"][at] > -1e-3 for at in constrained["forced"])


def test_a_sync_that_does_not_take(model, url, tmp_path, monkeypatch):
    load = VLLMApi.load
    loads = iter([load])
    monkeypatch.setattr(VLLMApi, "load", lambda *arguments: next(loads, lambda *_: None)(*arguments))
    with pytest.raises(truetune.RunError, match="has not taken all the weights of step 1"):
        train(model, url, tmp_path, learning_rate=0.3)
