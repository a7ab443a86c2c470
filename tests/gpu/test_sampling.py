"""The sampler's GPU decoders beside the model's own forward."""

import pytest
import torch

from tests.helpers.tiny import make_model
from truetune import console
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Sampling

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("dtype", "name", "tolerance"),
    [(torch.bfloat16, "flash attention in CUDA graphs", 0.06), (torch.float32, "CUDA graphs", 5e-3)],
)
def test_graphs_give_the_models_log_probs(family, dtype, name, tolerance):
    model = make_model(family, head_dim=64, sliding_window=16).to("cuda", dtype).eval()
    prompts = [Prompt(range(5, 5 + length), 20, Key(0, 0, length)) for length in (1, 9, 150, 40)]
    sampler = Sampler(model, range(20, 40), 64)
    with console.recorded_notices() as notices:
        groups = sampler.sample(prompts, Sampling(40, 1.0))
    assert (sampler.choice.name, sampler.choice.faults, notices) == (name, (), [])
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            with torch.no_grad():
                logits = model(torch.tensor([[*prompt.ids, *completion.ids]]).cuda()).logits[0, len(prompt.ids) - 1 :]
            own = logits.float().log_softmax(1)[range(len(completion.ids)), completion.ids]
            assert completion.log_probs == pytest.approx(own.tolist(), abs=tolerance)
