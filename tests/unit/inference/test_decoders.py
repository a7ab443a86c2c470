"""Each decoder against the model's own forward."""

import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

import truetune
from benchmarks import sampling as benchmark
from tests.helpers import graph_stand_in
from tests.helpers.tiny import make_model, save_model, sft_rows
from truetune.config import RunConfig
from truetune.inference.decoders import continuous, cpu, cuda_graphs
from truetune.inference.decoders.attention import FlashDecoding, gathered_attention
from truetune.inference.decoders.cuda_graphs import GraphedStep
from truetune.inference.decoders.passes import DecoderPasses
from truetune.inference.decoders.selection import Choice
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Sampling
from truetune.kernels.cpu import native
from truetune.kernels.cpu.product import beats_torch
from truetune.kernels.cuda.capture import Uncapturable
from truetune.model.layers.attention import plain_attention
from truetune.notices import recorded_notices
from truetune.planning.model_sizes import measure_model, sampler_bytes
from truetune.runs.models.reading import read_spec

STOPS, SAMPLING = range(20, 50), Sampling(10, 1.0)
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"attention_bias": True, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 72},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 4},
    "gpt2": {},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.2},
    "gpt_oss": {"head_dim": 8, "sliding_window": 4, **EXPERTS},
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 4, "attn_temperature_tuning": False, "moe_layers": []}
    | {"intermediate_size_mlp": 64},
}


def asked(lengths=(3, 1, 140, 6, 2), count=3):
    rng = random.Random(0)
    return [Prompt(rng.choices(range(3, 384), k=n), count, Key(0, 0, row)) for row, n in enumerate(lengths)]


def tiny(family, **changes):
    model = make_model(family, **FAMILIES.get(family, {}) | changes).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "A_log" not in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    if family == "gemma2":
        model.set_attn_implementation("eager")  # SDPA has no soft cap
    return model


def assert_own_log_probs(sampler, prompts=None, tolerance=2e-4):
    prompts = prompts or asked()
    groups = sampler.sample(prompts, SAMPLING)
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            with torch.no_grad():
                logits = sampler.model(torch.tensor([[*prompt.ids, *completion.ids]])).logits[0, len(prompt.ids) - 1 :]
            own = logits.float().log_softmax(1)[range(len(completion.ids)), completion.ids]
            assert completion.log_probs == pytest.approx(own.tolist(), abs=tolerance)
    return groups


def with_kernel(model, kernel, make_step=None):
    sampler, passes = Sampler(model, STOPS, 4), DecoderPasses(model, plain_attention, kernel)
    with torch.no_grad():
        step = partial(make_step, passes) if make_step else passes.eager_step
        sampler.choice = Choice("test", partial(continuous.ContinuousDecoder, passes, passes.layers(), step))
    return sampler


@pytest.mark.parametrize("family", FAMILIES)
def test_the_chosen_decoder_and_the_portable_one(family):
    sampler = Sampler(tiny(family), STOPS, 7)
    fast = assert_own_log_probs(sampler)
    assert sampler.choice.continuous and not sampler.choice.rejections
    portable = assert_own_log_probs(with_kernel(sampler.model, gathered_attention))
    assert [c.ids for group in fast for c in group] == [c.ids for group in portable for c in group]


def strict_fused(passes, cache, rows):
    return cpu.FusedStep(passes.model, cache, rows)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_the_fused_step_follows_adapters_as_they_change(family):
    base = tiny(family, **{"no_rope_layers": [1, 0]} if family == "smollm3" else {})
    model = get_peft_model(base, LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False))
    sampler = with_kernel(base, gathered_attention, strict_fused)
    before = assert_own_log_probs(sampler, asked((3, 9)))
    with model.disable_adapter():
        assert assert_own_log_probs(sampler, asked((3, 9))) != before


def test_the_fused_step_reads_bf16_weights():
    assert_own_log_probs(with_kernel(tiny("qwen3").bfloat16(), gathered_attention, strict_fused), tolerance=0.05)


@pytest.mark.parametrize("dtype", native.DTYPES)
def test_the_thin_product(dtype):
    rng = random.Random(0)
    for rows in (*range(1, 8), 13, 80):
        columns, depth, rank = rng.randint(1, 70), rng.choice([5, 64, 700, 1301]), rng.choice([3, 16, 20])
        x, narrow, start, bias = (
            torch.randn(shape) for shape in ((rows, depth), (rows, rank), (rows, columns), columns)
        )
        weight, up, out, alone = (
            torch.randn(columns, depth).to(dtype),
            torch.randn(columns, rank),
            start.clone(),
            start[-1:],
        )
        expected = start + bias + 0.5 * (x @ weight.float().T + narrow @ up.T)
        native.call("thin_product", out, x, weight, bias, narrow, up, 0.5, True)
        torch.testing.assert_close(out, expected, atol=2e-4, rtol=0)
        native.call("thin_product", alone, x[-1:], weight, bias, narrow[-1:], up, 0.5, True)
        assert torch.equal(alone, out[-1:])


def varlen_by_the_book(query, key, value, query_starts, key_starts, most, longest, *, seqused_k, scale, return_aux):
    """What torch documents of `varlen_attn`, which has no CPU kernel."""
    assert {query_starts.dtype, key_starts.dtype, seqused_k.dtype} == {torch.int32} and return_aux.lse
    assert len(key_starts) == len(query_starts) and 0 < seqused_k.min() <= seqused_k.max() <= longest
    outs, sums = [], []
    for at, (start, used) in enumerate(zip(key_starts, seqused_k, strict=False)):
        logits = torch.einsum("qhd,khd->hqk", query[query_starts[at] : query_starts[at + 1]], key[start : start + used])
        outs.append(torch.einsum("hqk,khd->qhd", (logits * scale).softmax(2), value[start : start + used]))
        sums.append((logits * scale).logsumexp(2))
    return torch.cat(outs), torch.cat(sums, dim=1)


def uncapturable(run):
    raise Uncapturable("it waits for the device")


@pytest.mark.parametrize(("family", "capture"), [("mistral", lambda run: run), ("llama4_text", uncapturable)])
def test_the_gpus_arithmetic_on_a_cpu(family, capture, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "GraphRecorder", lambda _: capture)
    with recorded_notices() as notices:
        kernel = FlashDecoding(varlen_by_the_book)
        assert_own_log_probs(with_kernel(tiny(family), kernel, GraphedStep))
    assert [notice.code == "sampler_not_graphed" for notice in notices] == [True] * (capture is uncapturable)


@pytest.mark.parametrize("lora", [False, True])
def test_the_cache_and_its_graphs_outlast_an_update(lora, monkeypatch):
    """In mixed precision, where a graph reads copies of the trained weights."""
    captures = []

    def record(work):
        captures.append(1)
        return graph_stand_in.record(work)

    monkeypatch.setattr(cuda_graphs, "GraphRecorder", lambda _: record)
    model = tiny("llama")
    if lora:
        get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))

    def sample(sampler):
        with torch.autocast("cpu", torch.bfloat16):
            return sampler.sample(asked((3, 9)), SAMPLING)

    def graphed():
        with torch.autocast("cpu", torch.bfloat16):
            return with_kernel(model, gathered_attention, GraphedStep)

    def update():
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad

    kept = graphed()
    kept.kept_bytes = 1 << 30
    before = sample(kept)
    cache = kept._kept._cache.keys[0]
    update()
    after = sample(kept)
    assert len(captures) == 1 and kept._kept._cache.keys[0] is cache
    assert after == sample(graphed()) != before

    update()
    with monkeypatch.context() as planted:
        planted.setattr(GraphedStep, "follow_weights", lambda _: None)
        assert sample(kept) != sample(graphed())
    model.model.norm.weight.data = model.model.norm.weight.data * 2  # it has moved
    assert sample(kept) == sample(graphed())


def test_the_sampler_keeps_nothing_that_training_needs_the_room_of():
    sampler = Sampler(tiny("llama"), STOPS, 4)
    for spare, keeps in [(None, False), (100, False), (1 << 30, True)]:
        sampler.kept_bytes = spare
        with recorded_notices() as notices:
            sampler.sample(asked((3, 9)), SAMPLING)
            assert sampler.release() == keeps
        assert [each.code for each in notices] == ["sampler_rebuilt"] * (spare is not None)


def test_a_prompt_is_read_once_and_a_finished_row_is_replaced():
    model, sizes = tiny("gpt2"), []
    sampler = Sampler(model, STOPS, 4)
    assert sampler.choice.continuous
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    lengths = [len(completion.ids) for group in sampler.sample(asked((50, 60), 9), SAMPLING) for completion in group]
    assert sum(sizes) == 110 + sum(lengths) - len(lengths) and len(set(lengths)) > 3
    assert len(sizes) <= 2 + sum(lengths) / 4 + 10


def test_little_memory_late_prompts_and_cancelling_change_no_sample(monkeypatch):
    sampler, prompts, rng = Sampler(tiny("llama"), STOPS, 5), asked((3, 30, 1, 8, 9, 2, 17)), random.Random(0)
    expected = [completion.ids for group in sampler.sample(prompts, SAMPLING) for completion in group]
    for free in (1, 130_000, 1 << 30):
        monkeypatch.setattr(continuous, "_free_bytes", lambda _, free=free: free)
        queue, rollouts, cancelled = sampler.queue(), [], set()
        with recorded_notices() as notices:
            for prompt in prompts:
                rollouts += queue.add(prompt, SAMPLING)
                cancelled.add(victim := rng.choice(rollouts))
                queue.cancel(victim)
                for _ in range(rng.randint(0, 4)):
                    queue.step()
            while queue:
                queue.step()
        assert bool(notices) == (free < 1 << 30)
        for rollout, ids in zip(rollouts, expected, strict=True):
            assert rollout.completion.ids == (ids[: len(rollout.completion.ids)] if rollout in cancelled else ids)


@pytest.mark.parametrize("family", ["lfm2", "mamba"])
def test_other_models_keep_their_own_cache(family):
    changes = {"layer_types": ["conv", "full_attention"]} if family == "lfm2" else {}
    sampler = Sampler(tiny(family, **changes), STOPS, 7)
    assert_own_log_probs(sampler, asked((3, 1, 9)))
    with recorded_notices() as notices:
        sampler.say_if_slow()
    assert sampler.choice.pads and "own cache, which is slower" in notices[0].text


def test_a_row_past_the_rope_switch_does_not_change_the_others():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 32}
    model = tiny(
        "llama", head_dim=8, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 16.0} | factors
    )
    assert_own_log_probs(Sampler(model, STOPS), asked((3, 60, 5)))


@pytest.mark.skipif(not beats_torch(torch.float32), reason="the fused step is for x86")
def test_a_model_that_is_not_what_its_class_says_is_found_out():
    model = tiny("llama")
    block = model.model.layers[0].mlp
    block.forward = lambda x, own=block.forward: own(x) * 1.02
    sampler = Sampler(model, STOPS)
    assert_own_log_probs(sampler, asked((4,)))
    assert sampler.choice.name == "native attention" and "differ" in sampler.choice.rejections[0]


def test_the_plan_covers_the_cache(tiny_llama):
    settings = RunConfig.of(model=tiny_llama, precision="fp32")
    sizes, queue = measure_model(read_spec(settings), settings), Sampler(make_model().eval(), (), 8).queue()

    def planned(length):
        shape = {"prompts": 2, "num_generations": 4, "prompt_length": 20, "max_completion_length": length}
        return sampler_bytes(sizes, "cpu", 4, **shape)

    for prompt in asked((20, 20), 4):
        queue.add(prompt, Sampling(30))
    queue.step()
    held = sum(tensor.nbytes for tensor in queue._usual._cache.keys + queue._usual._cache.values)
    assert held == pytest.approx((planned(30) - planned(0)) * (1 + 40 / 240), rel=0.01) and held < planned(30)


def test_a_trainer_samples_from_four_bit_weights_and_leaves_them(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    model = save_model(tmp_path, hidden_size=64, intermediate_size=128)
    trainer = truetune.Trainer(model=model, lora_r=4, load_in_4bit=True, precision="fp32")
    trainer.forward_backward(sft_rows(2))
    trainer.optim_step(0.05)
    before = {name: parameter.data.clone() for name, parameter in trainer.model.named_parameters()}
    monkeypatch.setattr(cpu, "fused_step", strict_fused)
    ((completion,),) = trainer.sampler.sample([Prompt([5, 6, 7])], SAMPLING)
    (own,) = trainer.log_probs([{"input_ids": [5, 6, 7, *completion.ids], "completion_mask": [0] * 3 + [1] * 10}])
    assert (
        completion.log_probs == pytest.approx(own.tolist(), abs=1e-3) and not trainer.sampler._sampler.choice.rejections
    )
    assert all(torch.equal(parameter.data, before[name]) for name, parameter in trainer.model.named_parameters())


def test_the_benchmark_runs(tiny_llama):
    sizes = "--prompts 2 --num_generations 2 --prompt_length 4 --max_completion_length 4 --repeats 1"
    result = benchmark.main(["--model", tiny_llama, *sizes.split()])
    assert result["truetune"].keys() == result["generate"].keys() == {"full", "ragged"}
