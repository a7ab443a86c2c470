"""Quantised exports in a real vLLM server. TRUETUNE_VLLM_PYTHON names the Python of an environment that has it."""

import os

import pytest
import torch

import truetune
from tests.helpers.tiny import make_tokenizer, save_model, sft_rows
from tests.integration.rl.test_real_vllm import SIZES, started
from tests.integration.test_quantized_exports import as_served
from tests.unit.exporting.test_gain import loaded, train
from truetune.endpoint import Endpoint

pytestmark = pytest.mark.on_request


@torch.no_grad()
def log_probs(model, ids):
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def test_w8a8_computes_as_it_was_scored_and_passes_verify(tmp_path):
    """It is the one scheme that vLLM has a kernel for on any x86 CPU."""
    python = os.environ.get("TRUETUNE_VLLM_PYTHON") or pytest.skip("needs TRUETUNE_VLLM_PYTHON")
    base = save_model(tmp_path / "base", **SIZES)
    run = train(tmp_path, base, lora_r=4, learning_rate=1e-2, max_steps=16)
    folder = truetune.export(run, tmp_path / "out", quantize="w8a8").path
    ids = make_tokenizer().encode(" ".join(row["completion"] for row in sft_rows(4, seed=2)))
    ours = log_probs(as_served(folder), ids)
    change = (ours - log_probs(loaded(base), ids)).abs().mean()

    with started(python, str(folder), [], "VLLM_SERVER_DEV_MODE", tmp_path / "vllm.log") as wait:
        url = f"{wait()}/v1"
        request = {"model": str(folder), "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 0}
        reply = Endpoint(url, "url").post("completions", request)
        result = truetune.verify(run, url, max_new_tokens=16)

    theirs = torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)])
    apart = (theirs - ours).abs().mean()
    print(f"{apart:.4f} nats apart, beside a change of {change:.2f}", *result.lines(), sep="\n")
    assert apart < change / 20
    assert result.passed and "about 6 bits" in result.checks[-1].text, result.to_json()
