"""Try every causal-LM architecture in transformers, and write the table in docs/models.md.

    python -m scripts.sweep_architectures              all of them
    python -m scripts.sweep_architectures llama bloom  some, whose places in the table are updated

Each is a tiny random model, loaded and checked as a run would. Its log-probs and gradients are then compared with
its own eager forward, one sequence at a time, on sequences several times as long as its windows and as those of the
start-up check. The exit status is 1 if any is wrong.
"""

import multiprocessing
import os
import re
import resource
import sys
import tempfile
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import truetune.model.lora.adapters  # noqa: F401  (imported once, before the forks)
from scripts.tiny_configs import VOCABULARY, tiny_config
from tests.helpers.tiny import make_tokenizer
from truetune import console
from truetune.config import RunConfig
from truetune.core.batch import build_batch, split
from truetune.core.tree import REJECTED, TokenPath, Tree
from truetune.errors import InputError, first_line
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.startup_check import build_plan
from truetune.model.capabilities import model_class
from truetune.model.loading import load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.notices import recorded_notices
from truetune.runs.models.reading import read_spec

SECONDS, BYTES = 60, 2 << 30
DOCS = Path(__file__).resolve().parents[1] / "docs" / "models.md"
CPU = torch.device("cpu")
PASSES = PassShapes(longest=48, pass_tokens=200, dropout=True)
_ORDER = ("WRONG", "packed", "padded", "refused", "not tried")


class Verdict(NamedTuple):
    outcome: str
    reason: str = ""
    remarks: str = ""  # printed, and not part of the table


def save_random_model(model_type: str, folder: str, **changes: Any) -> Any:
    """No weight stays at zero or one, where it could hide a fault."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    model = model_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model_class(config).from_pretrained(folder, attn_implementation="eager", use_kernels=False).eval()


def sample_trees() -> list[Tree]:
    rng = np.random.default_rng(1)
    first, second, prompt, chosen, rejected = (rng.integers(32, VOCABULARY, size) for size in (53, 19, 21, 26, 14))
    pair = [
        TokenPath.of([*prompt, *answer], [False] * len(prompt) + [True] * len(answer), branch)
        for branch, answer in ((0, chosen), (REJECTED, rejected))
    ]
    return [Tree((TokenPath.of(first),)), Tree(tuple(pair)), Tree((TokenPath.of([*first[:9], *second]),))]


def own_log_probs(model: Any, tokens: Any) -> torch.Tensor:
    ids = torch.as_tensor(tokens)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0]


def open_scorer(settings: RunConfig) -> Scorer:
    model = load_model(read_spec(settings), settings, CPU, VOCABULARY)
    scorer = Scorer(model, CPU, DTYPES[str(settings.training.precision)])
    scorer.adopt(build_plan(scorer, KernelConfig.of(settings, PASSES)))
    return scorer.train(dropout=False)


def disagreement(scorer: Scorer, model: Any) -> str | None:
    trees = sample_trees()
    for group in split(trees, scorer.packing, 1024):
        found = scorer(build_batch(trees, scorer.packing, group)).log_probs
        paths = [path for index in group for path in trees[index].paths]
        expected = torch.cat([own_log_probs(model, path.tokens)[path.targets - 1] for path in paths])
        if not (error := float((found - expected).abs().max())) < 1e-3:
            return f"log-probs differ by {error:.2g}"
        (found.sum() + expected.sum()).backward()
    own = dict(model.named_parameters())
    scale = max(float(parameter.grad.norm()) for parameter in own.values() if parameter.grad is not None)
    for name, parameter in scorer.model.named_parameters():
        found, expected = (torch.zeros_like(p) if p.grad is None else p.grad for p in (parameter, own[name]))
        if not (found - expected).norm() <= 5e-3 * expected.norm() + 1e-5 * scale:
            return f"the gradient of {name} differs"
    tokens = trees[0].paths[0].tokens
    with torch.no_grad():
        whole, other = own_log_probs(model, tokens), own_log_probs(model, [*tokens[:30], *tokens[:29:-1]])
    return None if torch.allclose(whole[:29], other[:29], atol=1e-4) else "it is not causal"


def try_architecture(model_type: str, folder: str) -> Verdict:
    try:
        model = save_random_model(model_type, folder)
    except Exception as error:
        return Verdict("not tried", "no tiny model could be built", f"{type(error).__name__}: {first_line(error)}")
    make_tokenizer().save_pretrained(folder)
    settings = RunConfig.of(
        model=folder, precision="fp32", objective="pretrain", max_length=64, gradient_checkpointing=True
    )
    with recorded_notices() as notices:
        try:
            scorer = open_scorer(settings)
        except InputError as error:
            return Verdict("refused", _general(str(error).replace(folder, "it").split(": ", 1)[-1]), str(error))
    if (fault := disagreement(scorer, model)) is not None:
        return Verdict("WRONG", fault)
    remarks = [notice.text for notice in notices if re.search("fast path|unusual|start-up check", notice.text)]
    try:
        with recorded_notices() as said:
            adapted = open_scorer(settings.updated(precision="bf16", lora_r=2))
        if (adapted.packing.packed, adapted.plan.fast_paths) != (scorer.packing.packed, scorer.plan.fast_paths):
            remarks += ["With bf16 and LoRA:", *(notice.text for notice in said)]
    except InputError as error:
        remarks.append(f"bf16 LoRA is refused: {error}")
    reason = next(
        (notice.text.split(": ", 1)[1] for notice in notices if notice.text.startswith("Batches are padded")), ""
    )
    return Verdict("padded" if reason else "packed", _general(reason), " ".join([reason, *remarks]))


def _general(reason: str) -> str:
    """Without what is special to one model, so that models share a row."""
    reason = re.sub(r"its [\w, ]+ layers cannot", "its recurrent, convolution or sparse layers cannot", reason)
    reason = re.sub(r"(it failed with|its log-probs|its gradients|one example).*", "packing fails the check", reason)
    return re.sub(r" with \w+(Error|Exception).*|\. .*|\.$", "", reason)


def _child(model_type: str, folder: str, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    try:
        answer.send(try_architecture(model_type, folder))
    except Exception as error:
        answer.send(Verdict("WRONG", "it crashed", f"{type(error).__name__}: {first_line(error)}"))


def in_a_fork(model_type: str) -> Verdict:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(model_type, folder, sender))
        child.start()
        sender.close()
        try:
            for _ in range(100 * SECONDS):
                if receiver.poll(0.1):
                    return receiver.recv()
                if psutil.Process(child.pid).memory_info().rss > BYTES:
                    break
            raise EOFError
        except EOFError:
            return Verdict("not tried", "it ran out of time or memory")
        finally:
            child.kill()
            child.join()


def table(verdicts: dict[str, Verdict]) -> str:
    rows = defaultdict(list)
    for model_type, verdict in sorted(verdicts.items()):
        rows[_ORDER.index(verdict.outcome), verdict.reason].append(model_type)
    lines = [f"{len(verdicts)} architectures of transformers {transformers.__version__}:", ""]
    lines += ["| outcome | why | architectures |", "|---|---|---|"]
    lines += [
        f"| {_ORDER[at]} ({len(names)}) | {why} | {', '.join(names)} |" for (at, why), names in sorted(rows.items())
    ]
    return "\n".join(lines)


def read_table(text: str) -> dict[str, Verdict]:
    rows = re.findall(r"^\| ([\w ]+) \(\d+\) \| (.*) \| (.*) \|$", text, flags=re.M)
    return {name: Verdict(outcome, why) for outcome, why, names in rows for name in names.split(", ")}


def main(arguments: list[str]) -> int:
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # loader threads race for torch's pool after a fork
    console.mute()
    verdicts = {}
    with console.quiet_libraries():
        with tempfile.TemporaryDirectory() as folder:  # so that the forks find lazy imports and kernels loaded
            try_architecture("llama", folder)
        for model_type in arguments or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            verdicts[model_type] = in_a_fork(model_type)
            print(model_type, *verdicts[model_type], sep="\t", flush=True)
    before, old, after = re.split("<!-- (?:end of )?sweep -->", DOCS.read_text())
    merged = (read_table(old) if arguments else {}) | verdicts
    DOCS.write_text(f"{before}<!-- sweep -->\n{table(merged)}\n<!-- end of sweep -->{after}")
    return int(any(verdict.outcome == "WRONG" for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
