"""The losses as their papers state them, on the model's own forward, one sequence at a time."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.tiny import step_lines

# One SGD step at rate 1 moves each weight by exactly its gradient.
ONE_SGD_STEP = {
    "precision": "fp32",
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "shuffle": False,
    "sample_max_new_tokens": 1,
}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def sequences(model, data, **settings):
    return [record["sequences"] for record in truetune.inspect(model=model, data=data, **settings).records()]


def log_prob(model, sequence):
    ids, trained = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["trained"]).bool()
    each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return each[trained[1:]].sum()


def sft_loss(model, rows):
    paths = [path for row in rows for path in row]
    return -sum(log_prob(model, path) for path in paths) / sum(sum(path["trained"]) for path in paths)


def pair_terms(model, reference, rows):
    """Log-probs, reference log-probs and lengths, each [pairs, 2]."""
    ours = torch.stack([torch.stack([log_prob(model, path) for path in row]) for row in rows])
    with torch.no_grad():
        theirs = torch.stack([torch.stack([log_prob(reference, path) for path in row]) for row in rows])
    return ours, theirs, torch.tensor([[sum(path["trained"]) for path in row] for row in rows])


def dpo_loss(model, reference, rows, beta=0.1):
    ours, theirs, _ = pair_terms(model, reference, rows)
    return -F.logsigmoid(beta * ((ours - theirs)[:, 0] - (ours - theirs)[:, 1])).mean()


def assert_step_matches(run_dir, start, loss, model):
    """`run_dir` took ONE_SGD_STEP from the folder `start`; `loss` is the oracle's, on `model`."""
    model.zero_grad()
    loss.backward()
    (line,) = step_lines(run_dir)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(line["loss"], loss.item(), rtol=2e-5, atol=1e-6)
    torch.testing.assert_close(line["grad_norm"], norm.item(), rtol=2e-4, atol=0)
    before, after = dict(load(start).named_parameters()), dict(load(run_dir).named_parameters())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            before[name] - after[name], parameter.grad, rtol=1e-3, atol=2e-5 * max(1, norm.item())
        )
