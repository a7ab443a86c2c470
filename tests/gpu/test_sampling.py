"""The sampler's GPU decoders beside the model's own forward."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.helpers.tiny import make_model
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Sampling
from truetune.kernels.cuda.capture import GraphRecorder
from truetune.notices import recorded_notices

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
    with recorded_notices() as notices:
        groups = sampler.sample(prompts, Sampling(40, 1.0))
    assert (sampler.choice.name, sampler.choice.rejections, notices) == (name, (), [])
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            with torch.no_grad():
                logits = model(torch.tensor([[*prompt.ids, *completion.ids]]).cuda()).logits[0, len(prompt.ids) - 1 :]
            own = logits.float().log_softmax(1)[range(len(completion.ids)), completion.ids]
            assert completion.log_probs == pytest.approx(own.tolist(), abs=tolerance)


@pytest.mark.parametrize("lora", [False, True])
def test_kept_graphs_follow_the_weights(lora, monkeypatch):
    model = make_model("llama", head_dim=64).to("cuda").eval()
    if lora:
        get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    prompts = [Prompt(range(5, 5 + length), 20, Key(0, 0, length)) for length in (9, 40)]

    def sample(sampler):
        with torch.autocast("cuda", torch.bfloat16):
            return sampler.sample(prompts, Sampling(20, 1.0))

    kept = Sampler(model, (), 64)
    kept.kept_bytes = 1 << 30
    before = sample(kept)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    expected = sample(Sampler(model, (), 64))
    monkeypatch.setattr(GraphRecorder, "__call__", lambda *_: pytest.fail("it captured again"))
    assert kept.choice.name == "flash attention in CUDA graphs"
    assert sample(kept) == expected != before


def test_graphs_outlast_those_of_another_sampler():
    model = make_model("llama", hidden_size=2048, head_dim=64).to("cuda", torch.bfloat16).eval()
    prompts = [Prompt(range(5, 20), 20)]
    first, second = Sampler(model, (), 64), Sampler(model, (), 64)
    first.kept_bytes = second.kept_bytes = 1 << 32
    assert first.choice.name == second.choice.name == "flash attention in CUDA graphs"
    expected = first.sample(prompts, Sampling(20))
    second.sample(prompts, Sampling(20))
    del first
    torch.cuda.empty_cache()
    assert second.sample(prompts, Sampling(20)) == expected
