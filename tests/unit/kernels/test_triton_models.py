"""The Triton paths on whole models, against the same models without them: on a GPU, or else interpreted."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

pytest.importorskip("triton")

import truetune
from tests.helpers.kernel_cases import SHORT_RUN
from tests.helpers.notices import said_notices
from tests.helpers.tiny import make_model, save_model, sft_rows, step_lines
from tests.helpers.workers import on_workers
from truetune.core.batch import Packing, build_batch
from truetune.core.tree import REJECTED, TokenPath, Tree
from truetune.kernels import cpu, cuda
from truetune.kernels.cuda import feed_forward, head, linear, norms, projection, rotary
from truetune.kernels.cuda.jit import launch as launching
from truetune.kernels.fast_path import forget_failures
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.heads import LogitTransform
from truetune.model.quantization import import_bitsandbytes, make_steady
from truetune.model.scorer import Scorer
from truetune.planning import doctor

DEVICE = torch.device(launching.DEVICE)
IDS = np.random.default_rng(0).integers(3, 384, 20)
TREES = [Tree((TokenPath.of(IDS[:7]), TokenPath.of([*IDS[:4], *IDS[10:13]], branch=REJECTED)))]
EVERY_MODEL = {"softmax", "norm_forward", "norm_backward", "activate"}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
interpreted = pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, tests/gpu has this")


def make_scorer(family="llama", lora=None, dtype=torch.float32, **changes):
    model = make_model(family, **SMALL | changes) if family != "gpt2" else make_model(family, n_layer=1, n_head=2)
    with torch.no_grad():
        for parameter in model.parameters():  # biases and norm weights start out too tidy to show a fault
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    if lora is not None:
        options = {"r": 5, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | lora
        model = get_peft_model(model.to(dtype), LoraConfig(fan_in_fan_out=family == "gpt2", **options))
    return scorer_of(model, dtype)


def scorer_of(model, dtype=torch.float32):
    torch.set_float32_matmul_precision("highest")
    return Scorer(model.to(DEVICE), DEVICE, dtype, plan=ExecutionPlan(Packing(), transform=LogitTransform())).train()


@contextmanager
def tuned(scorer):
    """Yields the names of the kernels that have run."""
    called = []
    forget_failures()
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        for module in feed_forward, head, norms, projection, rotary:
            patch.setattr(module, "launch", lambda *a, **k: (called.append(a[0].__name__), launching.launch(*a, **k)))
        for path in cuda.triton_paths(scorer):
            stack.callback(path.apply(scorer))
            stack.enter_context(scorer.trying(path.plan(scorer.plan)))
        yield called
    assert not forget_failures()


def run(scorer):
    scorer.zero_grad()
    log_probs = scorer(build_batch(TREES, scorer.packing).to(DEVICE)).log_probs
    (log_probs * torch.linspace(-1, 1.5, len(log_probs), device=DEVICE)).sum().backward()
    return {"log_probs": log_probs.detach()} | {
        name: p.grad for name, p in scorer.named_parameters() if p.requires_grad
    }


def assert_same_with_fast_paths(scorer):
    expected = run(scorer)
    with tuned(scorer) as called:
        found = run(scorer)
    share = 1e-4 if scorer.dtype == torch.float32 else 0.01
    for name, value in expected.items():
        assert (found[name] - value).norm() <= share * (value.norm() + 0.02), name  # a key bias has none but noise
    return set(called)


@pytest.mark.parametrize(
    ("family", "lora"),
    [(family, None) for family in "llama qwen2 gemma gemma3_text phi glm4 glm4_moe gpt2".split()]
    + [(family, {}) for family in "mistral qwen2 qwen3 gemma2 phi3 glm gpt2".split()],
    ids=str,
)
def test_every_gradient_matches_the_plain_model(family, lora):
    called = assert_same_with_fast_paths(make_scorer(family, lora))
    assert called == EVERY_MODEL | ({"rotate"} if family != "gpt2" else set())


@pytest.mark.parametrize(("family", "lora"), [("qwen3", None), ("gemma2", {}), ("gpt2", None)])
def test_under_autocast(family, lora):
    assert_same_with_fast_paths(make_scorer(family, lora, torch.float16))


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"alpha_pattern": {"k_proj": 3, "up_proj": 30}},
        {"rank_pattern": {"v_proj": 10}, "alpha_pattern": {"v_proj": 24}},
        {"lora_dropout": 0.2},
        {"target_modules": ["up_proj", "q_proj", "v_proj"]},
    ],
    ids=str,
)
def test_other_kinds_of_adapter(options):
    assert assert_same_with_fast_paths(make_scorer(lora=options)) >= EVERY_MODEL


def test_four_bit_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    import_bitsandbytes()
    folder = save_model(tmp_path, hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, device_map=DEVICE, dtype=torch.float32
    )
    make_steady(model, torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    assert "dequantize" in assert_same_with_fast_paths(scorer_of(model))


def test_hooks_still_run_and_checkpoints_and_tiles_change_nothing():
    scorer = make_scorer(num_hidden_layers=2)
    block = scorer.base.model.layers[0]
    for module in block.mlp.up_proj, block.self_attn.k_proj, block.input_layernorm:
        module.register_forward_hook(lambda _module, _inputs, output: output * 3)
    save_activation_memory(scorer, CheckpointConfig(gradient_checkpointing=True, mlp_tile_tokens=5))
    assert_same_with_fast_paths(scorer)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_checkpointed_block_keeps_its_input_alone(family):
    scorer, saved, calls = make_scorer(family, lora={}, intermediate_size=96), [], []
    scorer.base.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(0))
    with tuned(scorer), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        save_activation_memory(scorer, CheckpointConfig(gradient_checkpointing=True))
        run(scorer)
    assert len(calls) == 2 and not any(tensor.shape[-1:] == (96,) for tensor in saved)


def counting_layers(counts):
    def group(layers, *arguments):
        counts.append(len(layers))
        return projection.LayerGroup(layers, *arguments)

    return group


def test_adapters_are_cast_together_and_follow_their_weights():
    scorer = make_scorer(lora={}, dtype=torch.float16)
    adapters = {weight.data_ptr() for weight in scorer.parameters() if weight.requires_grad}
    casts = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and args[0].data_ptr() in adapters:
                casts.append(args[0])
            return operator(*args, **kwargs or {})

    with tuned(scorer):
        before = run(scorer)
        for weight in scorer.parameters():
            if weight.requires_grad:
                weight.data.mul_(1.5)
        with Watching():
            found = run(scorer)
    assert not casts
    expected = run(scorer)["log_probs"]
    assert (found["log_probs"] - expected).norm() < 0.05 * (before["log_probs"] - expected).norm()


def test_a_recomputation_stops_before_the_blocks_last_product(monkeypatch):
    scorer = make_scorer(lora={})
    filled = []
    fill = projection.LayerGroup.fill
    monkeypatch.setattr(projection.LayerGroup, "fill", lambda *given: filled.append(given[0].layers) or fill(*given))
    with tuned(scorer):
        save_activation_memory(scorer, CheckpointConfig(gradient_checkpointing=True))
        run(scorer)
    assert [len(layers) for layers in filled] == [3, 1, 2, 1, 3, 1, 2]


def test_a_block_is_fused_and_keeps_only_its_inputs_and_pre_activations(monkeypatch):
    scorer, saved, groups = make_scorer(lora={}, intermediate_size=96), [], []
    monkeypatch.setattr(linear, "LayerGroup", counting_layers(groups))
    with tuned(scorer), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        assert "forward" in vars(scorer.base.model.layers[0])
        scorer(batch := build_batch(TREES, scorer.packing).to(DEVICE))
    assert groups == [3, 1]
    assert sum(tensor.numel() == batch.tokens * 96 for tensor in saved) == 2


def test_sampling_casts_each_trained_weight_once():
    scorer, cast = make_scorer(dtype=torch.float16), []
    names = {weight.data_ptr(): name for name, weight in scorer.named_parameters() if "_proj" in name}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and args[0].data_ptr() in names:
                cast.append(names[args[0].data_ptr()])
            return operator(*args, **kwargs or {})

    with tuned(scorer), scorer.plain_model() as model, torch.no_grad(), Watching():
        for _ in range(2):
            model(torch.from_numpy(IDS[None, :3]).to(DEVICE), use_cache=False)
    assert sorted(cast) == sorted(names.values())


def test_generation_is_unchanged():
    scorer = make_scorer(lora={})

    def generate():
        with scorer.plain_model() as model:
            return model.generate(torch.from_numpy(IDS[None, :9]).to(DEVICE), max_new_tokens=3, do_sample=False)

    expected = generate()
    with tuned(scorer):
        assert torch.equal(generate(), expected)


@interpreted
def test_doctor_reports_a_kernel_that_cannot_be_built(monkeypatch):
    monkeypatch.setattr(doctor, "_MODELS", {"llama with LoRA": doctor._MODELS["llama with LoRA"]})
    monkeypatch.setattr(doctor, "has_fast_bf16", lambda _: False)
    monkeypatch.setattr(cpu, "fast_paths", lambda scorer: cuda.triton_paths(scorer)[1:])
    monkeypatch.setattr(rotary, "launch", None)
    ((_, verdicts),) = doctor.screenings(DEVICE)
    faults = {verdict.path: verdict.reason for verdict in verdicts if verdict.result != "kept"}
    assert (
        list(faults) == ["rotary embeddings"]
        and "the kernel for rotary embeddings failed" in faults["rotary embeddings"]
    )
    forget_failures()


def _train_on_triton(settings):
    # The head is left out, since the interpreter takes its rows one at a time.
    cpu.fast_paths = lambda scorer: cuda.triton_paths(scorer)[1:]
    groups = []
    linear.LayerGroup = counting_layers(groups)
    with said_notices() as notices:
        truetune.train(**settings)
    return groups, [text for text in notices if "slower" in text]


@interpreted
def test_lora_under_fsdp(tiny_llama, tmp_path):
    settings = SHORT_RUN | {"model": tiny_llama, "data": sft_rows(4), "precision": "fp32", "batch_size": 2}
    settings |= {"lora_r": 4, "nproc": None, "sample_max_new_tokens": 1, "gradient_checkpointing": True}
    found = on_workers(2, _train_on_triton, settings | {"fsdp": True, "output_dir": str(tmp_path / "ranks")})[0]
    assert 3 in found[0] and not found[1]
    truetune.train(**settings, fast_paths=False, output_dir=tmp_path / "plain")
    curves = ([(line["loss"], line["grad_norm"]) for line in step_lines(tmp_path / run)] for run in ("ranks", "plain"))
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)
