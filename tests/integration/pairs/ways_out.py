"""The ways out of a trained run. Each must keep what the run learned."""

import base64
import functools
import shutil
import threading
from contextlib import contextmanager
from unittest import mock

import httpx
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

import truetune
from tests.helpers.vision import Own
from tests.integration.pairs.features import LAYOUTS, TOOLS
from truetune.inference.serving.server import Server, listen
from truetune.model.loading import load_for_inference
from truetune.objectives import OBJECTIVES
from truetune.runs.folder import RunFolder
from truetune.runs.opening import open_model

_CLOSE = 1e-3  # of a log-prob or a score. Two steps move them by a tenth or more.
_QUESTION = "peara the red cat"


class Trained:
    """A case's finished run. `call` runs a function of truetune's in the case's layout."""

    def __init__(self, case, files, group, folder):
        self.case = case
        self.files = files
        self.folder = folder
        self.objective = OBJECTIVES[case.objective]
        self.call = _here if case.layout == "one" else group.call
        self.settings = files.settings(case)
        self.result = self.call(truetune.train, **self.settings, output_dir=str(folder / "run"))
        steps = [line for line in self.result.metrics if "loss" in line]
        assert len(steps) == 2 and all(line["grad_norm"] > 0 for line in steps), "it learned nothing"

    @functools.cached_property
    def model(self):
        """The result as every command loads it. `evaluates` holds that to the weights that trained."""
        return load_for_inference(open_model(self.result.output_dir), "cpu", "fp32")

    def inputs(self, folder):
        """Return a prompt as plain transformers makes it from a folder's own files, with no system message given."""
        if self.case.data == "images":
            parts = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
            row = {"prompt": [{"role": "user", "content": parts}], "images": ["0.png"]}
            return dict(Own(folder, self.files.root, model=self.model).inputs(row))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        text = _QUESTION
        if not self.objective.continues_text:
            chat = [{"role": "user", "content": _QUESTION}]
            text = tokenizer.apply_chat_template(chat, self.tools, add_generation_prompt=True, tokenize=False)
            assert self.settings["system_prompt"] in text
        return {"input_ids": torch.tensor([tokenizer.encode(text)])}

    @property
    def tools(self):
        return TOOLS if self.case.data == "tools" else None


def _here(function, *arguments, **keywords):
    return function(*arguments, **keywords)


def _figures(line):
    """An accuracy can turn on the last bit of a margin of zero."""
    return {name: value for name, value in line.items() if not name.endswith(("step", "seconds", "accuracy"))}


def _weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def matches_one_process(run):
    """The layout and the tuned kernels change no loss, gradient or held-out figure."""
    if run.case.layout == "one":
        return
    settings = {name: value for name, value in run.settings.items() if name not in LAYOUTS[run.case.layout]}
    same_kernels = run.case.model == "experts"  # the last bit can settle a tie between two experts
    alone = truetune.train(**settings | {"save_steps": 0, "fast_paths": same_kernels}, output_dir=run.folder / "alone")
    for found, expected in zip(run.result.metrics, alone.metrics, strict=True):
        assert _figures(found) == pytest.approx(_figures(expected), rel=_CLOSE, abs=_CLOSE / 10)


def resumes(run):
    """A copy of the run, as a kill after its first checkpoint leaves it, ends with the very same weights."""
    of_the_end = shutil.ignore_patterns("*.safetensors", "step-2", "verdict.json")
    copy = RunFolder(shutil.copytree(run.result.output_dir, run.folder / "resumed", ignore=of_the_end))
    state = copy.state()
    state.status = "running"
    copy.write_state(state)
    resumed = run.call(truetune.train, **run.settings, output_dir=str(copy.path))
    first, last = ([line for line in result.metrics if "loss" in line] for result in (run.result, resumed))
    assert [ours == theirs for ours, theirs in zip(first, last, strict=True)] == [True, False], "step 2 alone is new"
    torch.testing.assert_close(_weights(copy.path), _weights(run.result.output_dir), rtol=0, atol=0)


def evaluates(run):
    """The saved files give the figures that the run measured on the weights in its memory."""
    found = run.call(truetune.evaluate, str(run.result.output_dir), trust_remote_code=True)
    expected = _figures(run.result.eval)
    assert expected and {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


@torch.no_grad()
def exports(run):
    """Plain transformers gives the run's log-probs, or its score, from the export's own prompt."""
    exact = {"dequantize": True} if run.case.adapter == "qlora" else {}
    exact |= {"calibration_tokens": 0} if run.case.adapter == "qat" else {}
    folder = truetune.export(run.result.output_dir, run.folder / "export", **exact).path
    if run.case.data == "images":
        plain = Own(folder, run.files.root).model
    elif run.objective.classifier:
        plain = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    else:
        plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = plain(**run.inputs(folder)).logits
    torch.testing.assert_close(found, run.model(**run.inputs(run.result.output_dir)).logits, rtol=0, atol=_CLOSE)


@torch.no_grad()
def serves(run):
    """A client gets the likeliest tokens of the run's own forward, with their log-probs."""
    if run.objective.classifier:
        loading = mock.patch.object(PreTrainedModel, "from_pretrained", side_effect=AssertionError("weights were read"))
        with loading, pytest.raises(truetune.InputError, match="gives scores and not text"):
            truetune.Chat(run.result.output_dir)
        return
    with _serving(run.result.output_dir) as client:
        response = client.post("/v1/chat/completions", json=_request(run))
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    inputs = run.inputs(run.result.output_dir)
    assert response.json()["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made = run.model.generate(**inputs, max_new_tokens=3, **options)
    likeliest = torch.cat(made.logits).log_softmax(1).max(1)
    assert choice["token_ids"] == likeliest.indices.tolist()
    served = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert served == pytest.approx(likeliest.values.tolist()[: max(len(served), len(made.logits) - 1)], abs=_CLOSE)


def _request(run):
    content = _QUESTION
    if run.case.data == "images":
        url = "data:image/png;base64," + base64.b64encode((run.files.root / "0.png").read_bytes()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]
    request = {"model": "run", "messages": [{"role": "user", "content": content}], "tools": run.tools}
    return request | {"temperature": 0, "max_tokens": 3, "logprobs": True, "return_token_ids": True}


@contextmanager
def _serving(folder):
    server = Server(truetune.Chat(folder, device="cpu"), "run", None, 16, None)
    with listen("127.0.0.1", 0, None) as listener:
        thread = threading.Thread(target=server.run, args=(listener,))
        thread.start()
        try:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=address, timeout=120, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.http.should_exit = True
            thread.join()


WAYS_OUT = {"layout": matches_one_process, "resume": resumes, "eval": evaluates, "export": exports, "serve": serves}
