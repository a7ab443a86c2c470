"""The experts' grouped kernel: on a GPU, or else under Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from truetune.config import RunConfig
from truetune.kernels import cuda, startup_check
from truetune.kernels.config import KernelConfig
from truetune.kernels.cuda import experts
from truetune.kernels.cuda.jit.launch import DEVICE
from truetune.kernels.fast_path import forget_failures
from truetune.model.experts.routed import Groups
from truetune.model.loading import load_model
from truetune.model.scorer import Scorer
from truetune.runs.models.reading import read_spec


@pytest.mark.parametrize("can_build", [True, False])
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs", "transposed"),
    [([0, 130, 1, 0, 64], 72, 136, True), ([3, 5, 0], 8, 40, False), ([65], 130, 4, False)],
)
def test_the_product_and_its_gradients_match_a_matrix_for_each_row(
    sizes, inputs, outputs, transposed, can_build, monkeypatch
):
    if not can_build:
        monkeypatch.setattr(experts, "launch", None)
    torch.manual_seed(0)
    x = torch.randn(sum(sizes), inputs).to(DEVICE, torch.float16).requires_grad_()
    matrices = torch.randn(len(sizes), inputs, outputs).to(x)
    matrices = (matrices.mT.contiguous().mT if transposed else matrices).requires_grad_()
    upstream = torch.randn(sum(sizes), outputs).to(x)
    counts = torch.tensor(sizes, device=DEVICE)

    forget_failures()
    found = experts.grouped_product(x, matrices, counts.cumsum(0).int())
    expected = torch.einsum("ri,rio->ro", x.double(), matrices.double().repeat_interleave(counts, 0))
    results = [(out, *torch.autograd.grad(out, (x, matrices), upstream.to(out))) for out in (found, expected)]
    for ours, truth in zip(*results, strict=True):
        assert (ours - truth).double().norm() <= 2e-3 * truth.double().norm()
    assert bool(forget_failures()) != can_build


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4, "lora_target_modules": ("all-linear",)}], ids=str)
def test_a_model_passes_the_check_with_it_and_reads_no_group_sizes(settings, tmp_path, monkeypatch):
    config = RunConfig.of(model=str(save_family(tmp_path, "mixtral")[0]), precision="fp16", **settings)
    device = torch.device(DEVICE)
    spec = read_spec(config)
    scorer = Scorer(load_model(spec, config, device, len(spec.tokenizer)), device, torch.float16)
    monkeypatch.setattr(startup_check, "fast_paths_for", lambda scorer, _: cuda.expert_paths(scorer))
    monkeypatch.setattr(Groups, "sizes", None)
    launch = experts.launch
    launched = set()
    monkeypatch.setattr(experts, "launch", lambda kernel, *a, **k: launched.add(kernel) or launch(kernel, *a, **k))
    with said_notices() as notices:
        plan = startup_check.build_plan(scorer, KernelConfig())
    assert plan.fast_paths == ("grouped experts",), notices
    assert len(launched) == 2
