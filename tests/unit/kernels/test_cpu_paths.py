"""The CPU fast paths on whole models, against the same models without them."""

import copy
import platform
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_model
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import REJECTED, TokenPath, Tree
from truetune.kernels.cpu import allocator, fast_paths, native
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.heads import LogitTransform
from truetune.model.scorer import Scorer

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the kernels are written for Linux")
FP32, BF16 = torch.float32, torch.bfloat16
IDS = np.random.default_rng(0).integers(3, 384, 200)
TREES = [
    Tree((TokenPath.of(IDS[:70]),)),
    Tree((TokenPath.of(IDS[70:110]), TokenPath.of([*IDS[70:90], *IDS[110:125]], branch=REJECTED))),
    Tree((TokenPath.of([*IDS[:9], *IDS[130:150]]),)),
]
KERNELS = {"product", "attention_forward", "attention_backward", "pick_targets", "norm", "norm_backward", "activate"}


def with_lora(model, **options):
    options = {"r": 5, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **options))


def make_scorer(model, dtype=FP32):
    plan = ExecutionPlan(Packing(multiple=16), transform=LogitTransform())
    return Scorer(model, torch.device("cpu"), dtype, plan=plan).train()


@contextmanager
def tuned(scorer, own_products=True):
    """Yields the names of the kernels that have run."""
    called, call = set(), native.call
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "call", lambda name, *arguments: (called.add(name), call(name, *arguments)))
        patch.setattr("truetune.kernels.cpu.product.beats_torch", lambda _: own_products)
        for path in fast_paths(scorer):
            stack.callback(path.apply(scorer))
            stack.enter_context(scorer.trying(path.plan(scorer.plan)))
        yield called


def run(scorer, trees=TREES):
    scorer.zero_grad()
    log_probs = scorer(build_batch(trees, scorer.packing)).log_probs
    (log_probs * torch.linspace(0.5, 1.5, len(log_probs))).sum().backward()
    return {"log_probs": log_probs.detach()} | {
        name: p.grad for name, p in scorer.named_parameters() if p.requires_grad
    }


def assert_same_with_fast_paths(scorer, **options):
    expected = run(scorer)
    with tuned(scorer, **options) as called:
        found = run(scorer)
    for name, value in expected.items():
        assert (found[name] - value).norm() <= (1e-4 if scorer.dtype is FP32 else 0.08) * value.norm(), name
    return called


def same_bits(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "own_kernel"), [("llama", "rotate"), ("qwen2", "rotate"), ("qwen3", "rotate"), ("gpt2", "drop")]
)
def test_every_gradient_matches_the_plain_model(family, own_kernel, lora, dtype):
    model = make_model(family)
    with torch.no_grad():
        for parameter in model.parameters():  # biases and norm weights start out too tidy to show a fault
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    called = assert_same_with_fast_paths(make_scorer(with_lora(model.to(dtype)) if lora else model, dtype))
    assert called >= {*KERNELS, own_kernel}


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_dropout": 0.2}, {"use_rslora": True}, {"target_modules": ["up_proj", "v_proj"]}],
    ids=str,
)
def test_other_kinds_of_adapter(options):
    assert_same_with_fast_paths(make_scorer(with_lora(make_model(), **options)))


@pytest.mark.parametrize("make", [lambda: make_model("gpt2"), lambda: with_lora(make_model().to(BF16))])
def test_with_torchs_products_as_on_amx_and_arm(make):
    assert "product" not in assert_same_with_fast_paths(make_scorer(make(), BF16), own_products=False)


def test_modules_that_only_look_like_llamas_are_left_alone():
    called = assert_same_with_fast_paths(make_scorer(make_model("gemma", head_dim=8, hidden_act="relu")))
    assert not called & {"norm", "activate"}
    model = make_model("ernie4_5", head_dim=8)  # its rotation pairs neighbouring elements
    assert "rotate" not in assert_same_with_fast_paths(make_scorer(model))


def test_a_hook_inside_a_block_still_runs():
    model = make_model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _module, _inputs, output: output.mul_(3))
    assert_same_with_fast_paths(make_scorer(model))


def test_a_loaded_model_keeps_its_fast_paths_through_a_change_of_mode(tiny_llama):
    scorer = make_scorer(AutoModelForCausalLM.from_pretrained(tiny_llama))
    with tuned(scorer) as called:
        run(scorer.eval().train())
    assert called >= KERNELS


def test_four_bit_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    make_model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    assert "dequantize" in assert_same_with_fast_paths(make_scorer(with_lora(model)))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_repeats_and_checkpointing_give_the_same_bits(family):
    scorer = make_scorer(make_model(family), BF16)
    with tuned(scorer):
        first = run(scorer)
        assert same_bits(first, run(scorer))
        save_activation_memory(scorer, CheckpointConfig(gradient_checkpointing=True))
        assert same_bits(first, run(scorer))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_micro_batches_add_up_and_hooks_see_each(family, monkeypatch):
    monkeypatch.setattr(allocator, "_SMALLEST", 1)
    scorer = make_scorer(make_model(family, pad_token_id=int(IDS[75])))
    hooked, seen = [p for p in scorer.parameters() if p.dim() == 2][-1], []

    def in_parts():
        scorer.zero_grad()
        for tree in TREES:
            scorer(build_batch([tree], scorer.packing)).log_probs.sum().backward()
        return [parameter.grad for parameter in scorer.parameters()]

    expected = in_parts()
    hooked.register_hook(seen.append)
    with tuned(scorer):
        found = in_parts()
        torch.testing.assert_close(sum(seen), hooked.grad)
        torch.autograd.grad(scorer(build_batch(TREES, scorer.packing)).log_probs.sum(), list(scorer.parameters()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 900), st.integers(0, 9)), max_size=40))
def test_a_region_never_hands_out_live_memory_and_gets_it_all_back(requests):
    region, live = allocator.Region(4096), {}
    for mark, (size, slot) in enumerate(requests):
        if (view := region.take(size)) is not None:
            live[slot] = mark, torch.frombuffer(view, dtype=torch.uint8).fill_(mark)[:size]
            del view
        assert all((tensor == mark).all() for mark, tensor in live.values())
    live.clear()
    assert region.take(4096) is not None


def test_log_probs_have_the_same_bits_in_any_batch_and_under_a_fresh_adapter():
    model = with_lora(make_model().to(BF16), init_lora_weights=True)
    scorer = make_scorer(model, BF16)
    with tuned(scorer):
        together = run(scorer)["log_probs"]
        with torch.no_grad(), model.disable_adapter():
            apart = torch.cat([scorer(build_batch([tree], scorer.packing)).log_probs for tree in TREES])
    assert torch.equal(together, apart)


def test_undoing_leaves_no_trace_and_a_copy_uses_its_own_weights():
    scorer = make_scorer(make_model())
    before, keys = run(scorer), list(scorer.state_dict())
    ids = torch.from_numpy(IDS[None, :20])
    with tuned(scorer), scorer.plain_model() as model, torch.no_grad():
        assert list(scorer.state_dict()) == keys
        other = copy.deepcopy(model)
        other.model.norm.weight.zero_()
        assert model(ids).logits.any() and not other(ids).logits.any()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(native, "call")
        assert same_bits(before, run(scorer))


def test_generation_is_unchanged():
    scorer = make_scorer(make_model())

    def generate():
        with scorer.plain_model() as model:
            return model.generate(torch.from_numpy(IDS[None, :9]), max_new_tokens=6, do_sample=False)

    expected = generate()
    with tuned(scorer):
        assert torch.equal(generate(), expected)


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no C compiler"), ("false", "false failed")])
def test_without_a_working_compiler_the_reference_implementations_are_used(compiler, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("TRUETUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    scorer = make_scorer(make_model())
    with said_notices() as notices:
        assert not assert_same_with_fast_paths(scorer)
    assert len(notices) == 1 and cause in notices[0]
    assert not list(tmp_path.glob("kernels/*"))
