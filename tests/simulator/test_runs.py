"""Whole runs on a simulated GPU, with real values, beside the same runs on the CPU in fp32."""

import json

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.architectures import save_family
from tests.helpers.layout_runs import (
    CONTEXT,
    DDP,
    EXPERTS,
    FP32,
    FSDP,
    OFFLOAD,
    PIPELINE,
    RECOMPUTING,
    TENSOR,
    Runs,
    Tolerance,
    assert_same_run,
)
from tests.helpers.tiny import make_tokenizer, save_model, sft_rows, step_lines, write_jsonl
from tests.helpers.vision import image_rows, save_vision_model
from tests.simulator.cards import A100, H100, RTX4090, T4
from tests.simulator.process import brief_verdicts
from truetune.notices import recorded_notices

TOLERANCES = {"fp32": FP32, "fp16": Tolerance(0.01, 0.1), "bf16": Tolerance(0.02, 0.3)}
LORA = {"lora_r": 8}
QLORA = {"lora_r": 8, "load_in_4bit": True}
SMALL_PASSES = {"max_length": 64, "micro_batch_tokens": 64}  # the start-up check makes one of full size
# A run may say these. Any other notice tells of a kernel that failed, or of a slower way.
HARMLESS = {"balance_loss", "no_balance_loss", "no_fla", "tower_frozen", "pad_token", "fp8_layers"}
HARMLESS |= {"completions_cut", "answers_cut", "equal_rewards", "result_not_best"}  # of rollouts


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with brief_verdicts():
        yield Runs(tmp_path_factory.mktemp("simulated"))


def train(settings):
    from tests.simulator import device

    result = truetune.train(**settings)
    assert torch.get_float32_matmul_precision() == "highest", "the run left TF32 on"
    counts = device.counts()
    counts["compiled graphs"] = counters["stats"]["unique_graphs"]
    counts["graph breaks"] = counters["graph_break"].total()
    return result, counts


def compare(simulator, runs, card, settings, precision, layout=None, ranks=1):
    """Train on the card and on the CPU. Returns what the card counted."""
    settings = settings | {"micro_batch_tokens": 128}
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        settings["model"] = in_bf16(settings["model"], runs.folder())
    on_card = settings | (layout or {}) | {"device": "cuda", "precision": precision, "output_dir": str(runs.folder())}
    found, counts = simulator.call(card, train, on_card, ranks=ranks)
    assert_kept_fast_paths(found, card)
    assert_same_run(found, truetune.train(**settings), TOLERANCES[precision])
    return counts


def in_bf16(model, folder):
    """Copy a model with its weights rounded, as real ones are. They then get the same codes in any precision."""
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_kept_fast_paths(result, card):
    state = json.loads((result.output_dir / "state.json").read_text())
    summary = dict(state["summary"])
    assert card.name in summary["device"]
    assert "attention" in summary["fast paths"] and summary["layout"].startswith("packed")
    said = [notice["text"] for notice in state["notices"] if notice["code"] not in HARMLESS]
    assert [text for text in said if "its recurrent layers keep a state" not in text] == []  # a hybrid's sampler


def case(objective, card, precision, model, name, layout, **more):
    return pytest.param(objective, card, precision, model, layout, more, id=f"{objective}-{name}")


# A run is slow under Triton's interpreter, so each tries an objective and a layout at once.
@pytest.mark.parametrize(
    ("objective", "card", "precision", "model", "layout", "more"),
    [
        case("dpo", T4, "fp16", "wide", "ddp", DDP, **QLORA, offload_checkpoints=True),
        case("pretrain", RTX4090, "fp32", "untied", "offload", OFFLOAD | RECOMPUTING, from_scratch=True),
        case("orpo", A100, "fp16", "untied", "tensor", TENSOR, **LORA),
        case("reward", T4, "fp32", "wide", "pipeline", PIPELINE),
        case("kto", H100, "fp16", "wide", "context", CONTEXT, **LORA),
        case("simpo", A100, "fp32", "sparse", "experts", EXPERTS),
    ],
)
def test_two_cards_train_as_one_cpu_does(simulator, runs, objective, card, precision, model, layout, more):
    settings = runs.settings(model, objective, **more)
    if objective == "reward":
        settings |= {"data": runs.data("dpo", 9, 0), "eval_data": runs.data("dpo", 3, 1)}
    assert compare(simulator, runs, card, settings, precision, layout, ranks=2)["collectives"]


@pytest.mark.parametrize(("precision", "factor"), [("fp16", 1.15), ("bf16", 1.5)])
def test_the_tolerances_catch_updates_of_the_wrong_size(runs, precision, factor):
    settings = runs.settings("wide", "sft", **LORA)
    wrong = settings | {"learning_rate": factor * settings["learning_rate"], "output_dir": str(runs.folder())}
    updates_only = TOLERANCES[precision]._replace(metrics=1.0)
    with pytest.raises(AssertionError):
        assert_same_run(truetune.train(**wrong), truetune.train(**settings), updates_only)


def test_experts_take_the_grouped_product(simulator, runs):
    # Every token takes both experts, so no rounding tips a router.
    model = save_model(runs.folder(), "mixtral", num_local_experts=2, num_experts_per_tok=2, hidden_size=64)
    counts = compare(simulator, runs, H100, runs.settings("wide", "sft", **QLORA) | {"model": model}, "bf16")
    assert counts["operation aten::_grouped_mm"]


def test_sft_takes_the_triton_kernels(simulator, runs):
    counts = compare(simulator, runs, H100, runs.settings("wide", "sft", **LORA), "bf16")
    assert all(counts[f"operation triton {name}"] for name in ("norm_forward", "rotate", "activate", "softmax"))


@pytest.mark.on_request
def test_sinks_take_flex_attention_while_the_check_pins_the_experts(simulator, runs):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 6}
    model = save_model(runs.folder(), "gpt_oss", **sizes)
    counts = compare(simulator, runs, RTX4090, runs.settings("wide", "sft", **LORA) | {"model": model}, "bf16")
    assert counts["compiled graphs"] and counts["operation triton grouped_product"]


def test_distillation_into_an_adapter_on_8_bit_weights(simulator, runs):
    settings = runs.settings("untied", "distill", teacher_model=runs.model("wide"), load_in_8bit=True, **LORA)
    assert compare(simulator, runs, T4, settings, "fp16")["operation bitsandbytes::int8_vectorwise_quant"]


def test_compiled_blocks_are_traced_whole_with_their_attention(simulator, runs):
    model = save_model(runs.folder(), hidden_size=64, num_hidden_layers=1)
    settings = runs.settings("wide", "sft", **LORA) | {"model": model}
    counts = compare(simulator, runs, A100, settings, "fp16", {"compile": True} | RECOMPUTING)
    assert counts["compiled graphs"] and not counts["graph breaks"]


def test_a_hybrid(simulator, runs):
    model, _ = save_family(runs.folder(), "qwen3_5_text")
    compare(simulator, runs, RTX4090, runs.settings("wide", "sft", **LORA) | {"model": model}, "fp32")


def test_images(simulator, runs, tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen2_5_vl")
    rows, _ = image_rows(tmp_path)
    held_out, _ = image_rows(tmp_path, images=((5,), (6,)))
    settings = runs.settings("wide", "sft", **LORA, batch_size=2) | {
        "model": model,
        "data": rows,
        "eval_data": held_out,
    }
    compare(simulator, runs, A100, settings, "fp16")


def test_soft_caps_and_windows_take_flex_attention(simulator, runs):
    model = save_model(runs.folder(), "gemma2", head_dim=16, sliding_window=6, attn_logit_softcapping=2.0)
    counts = compare(simulator, runs, RTX4090, runs.settings("wide", "ipo", **LORA) | {"model": model}, "fp16")
    assert counts["operation aten::tanh"]


def test_fp8(simulator, runs):
    settings = runs.settings("wide", "sft", micro_batch_tokens=128, precision="fp8", compile=False)
    on_card = settings | {"device": "cuda", "output_dir": str(runs.folder())}
    found, counts = simulator.call(H100, train, on_card)
    assert counts["operation aten::_scaled_mm"]
    assert_kept_fast_paths(found, H100)
    # Three bits magnify the kernels' differences in single gradients, so only the curves are compared.
    curves = [[line["loss"] for line in step_lines(run.output_dir)] for run in (found, truetune.train(**settings))]
    assert curves[0] == pytest.approx(curves[1], abs=0.05 * (curves[1][0] - curves[1][-1]))


def sample(model, settings):
    from tests.simulator import device

    trainer = truetune.Trainer(model=model, **settings)
    prompts = [row["prompt"] for row in sft_rows(5)]
    with recorded_notices() as notices:
        lines = trainer.sample(prompts, temperature=0, max_completion_length=8)
    assert notices == []
    return lines, device.counts()


@pytest.mark.parametrize(("card", "precision"), [(T4, "fp32"), (H100, "fp16")], ids=["t4", "h100"])
def test_the_sampler_writes_the_models_likeliest_tokens(simulator, tiny_llama, card, precision):
    lines, counts = simulator.call(card, sample, tiny_llama, {"precision": precision, **SMALL_PASSES, **LORA})
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    for line in lines:
        written = torch.tensor(line["completion_ids"])
        logits = model(torch.tensor([line["prompt_ids"] + line["completion_ids"]])).logits[0, -len(written) - 1 : -1]
        assert (logits.max(1).values - logits[torch.arange(len(written)), written]).max() < 0.01
    assert counts["graph replays"] or card is T4


def share_of_even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize(
    ("layout", "ranks"), [pytest.param({}, 1, marks=pytest.mark.on_request), (FSDP, 2)], ids=["alone", "fsdp"]
)
def test_grpo(simulator, runs, layout, ranks):
    prompts = write_jsonl(runs.root / "prompts.jsonl", [{"prompt": row["prompt"]} for row in sft_rows(6)])
    held_out = write_jsonl(runs.root / "held-out.jsonl", [{"prompt": "the small bird sings over a stone"}])
    settings = runs.settings("wide", "grpo", **LORA) | {"data": prompts, "eval_data": held_out, "max_steps": 3}
    settings |= {"reward_funcs": [share_of_even_tokens], "num_generations": 4, "max_completion_length": 4}
    compare(simulator, runs, A100, settings | {"batch_size": 8}, "fp32", layout, ranks)


def break_the_rules():
    values = torch.ones(4, 4, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values @ torch.ones(4, 4)
    with pytest.raises(RuntimeError, match="generator"):
        values.normal_(generator=torch.Generator())
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(T4.bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        values.sum().item()


def test_the_simulator_refuses_what_a_card_does(simulator):
    simulator.call(T4, break_the_rules)
