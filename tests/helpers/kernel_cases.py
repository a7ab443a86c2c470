"""Inputs for the GPU kernels, and a comparison of whole runs."""

import random

import torch
from safetensors.torch import load_file

import truetune
from tests.helpers.tiny import step_lines
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.model.layers.attention import AttentionCall
from truetune.model.layers.dropout import AttentionDropout

CPU = torch.device("cpu")


def forest(seed):
    """Forks within and between examples, over several blocks."""
    rng = random.Random(seed)

    def words(most):
        return [rng.randrange(5, 300) for _ in range(rng.randint(2, most))]

    system = words(40)
    prompts = [system * rng.randint(0, 1) + words(150) for _ in range(3)]
    trees = [Tree(tuple(TokenPath.of(prompt + words(90)) for _ in range(rng.randint(1, 3)))) for prompt in prompts]
    return build_batch(trees, Packing(multiple=64))


def inputs(batch, device=CPU, dtype=torch.float32, sizes=(16, 16, 16), heads=(4, 2, 2), **options):
    torch.manual_seed(0)
    shapes = [(1, count, batch.tokens, size) for count, size in zip(heads, sizes, strict=True)]
    tensors = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    if options.get("sinks"):
        options["sinks"] = torch.randn(heads[0], device=device, requires_grad=True)
    if options.get("dropout"):
        pool, offsets = torch.rand(2000) > 0.3, torch.randint(1000, (heads[0], batch.tokens))
        options["dropout"] = AttentionDropout(0.3, pool.to(device), offsets.to(device))
    return tensors, AttentionCall(batch.segments, 0.3, **options)


def with_gradients(kernel, tensors, call):
    output = kernel(*tensors, call).float()
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.device)
    leaves = tensors if call.sinks is None else [*tensors, call.sinks]
    return [output, *(gradient.float() for gradient in torch.autograd.grad((output * weights).sum(), leaves))]


VARLEN_CASES = [{}, {"window": 20}, {"sizes": (20, 20, 12)}]
TREE_CASES = [{"softcap": 1.5, "window": 20}, {"sinks": True, "chunk": 48, "sizes": (20, 20, 12)}, {"dropout": True}]


SHORT_RUN = {"nproc": 1, "batch_size": 8, "sample_max_new_tokens": 2, "micro_batch_tokens": 128}
SHORT_RUN |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4}  # or Adam would make whole steps of rounding noise


def _trained(folder, settings):
    truetune.train(**settings, output_dir=folder)
    (weights,) = (load_file(path) for path in folder.glob("*model.safetensors"))
    curve = torch.tensor([(line["loss"], line["grad_norm"]) for line in step_lines(folder)])
    return curve, torch.cat([weights[name].float().flatten() for name in sorted(weights)])


def assert_same_training(folder, settings, tuned, plain, exact=None):
    """Curves and updates agree to fp32's rounding. Given `exact`, to three times the `plain` run's error beside it."""
    _, start = _trained(folder / "start", settings | plain | {"learning_rate": 0, "max_steps": 1})
    found, own = _trained(folder / "tuned", settings | tuned), _trained(folder / "plain", settings | plain)
    curve, weights = own if exact is None else _trained(folder / "exact", settings | exact)

    def errors(run):
        update = (run[1] - weights).norm() / (weights - start).norm()
        return torch.cat([(run[0] - curve).norm(dim=0) / curve.norm(dim=0), update[None]])

    least = torch.tensor([1e-5, 1e-4, 1e-3] if exact is None else [1e-3, 4e-3, 4e-3])  # loss, grad_norm, update
    assert (errors(found) <= torch.maximum(3 * errors(own), least)).all(), (errors(found), errors(own))
