"""Each family against its own eager forward, one sequence at a time."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

import truetune
from scripts import sweep_architectures as sweep
from scripts.tiny_configs import tiny_config
from tests.helpers.architectures import save_family
from tests.helpers.notices import said_notices
from tests.helpers.oracle import ONE_SGD_STEP, assert_step_matches, sequences, sft_loss
from tests.helpers.tiny import CHATML, pair_rows, save_model, sft_rows, step_lines, write_jsonl
from truetune.config import RunConfig
from truetune.core.batch import Packing, build_batch
from truetune.errors import InputError

SHAPED_LOGITS = {
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5, "query_pre_attn_scalar": 8},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "cohere": {"logit_scale": 0.3},
}
CHANGES = SHAPED_LOGITS | {"mistral": {"sliding_window": 4}}
PACKED = "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 granite cohere".split()
PACKED += "mixtral qwen3_moe glm4_moe_lite deepseek_v3 gpt_oss".split()
PACKED += "lfm2 qwen3_5_text qwen3_next nemotron_h granitemoehybrid".split()
PADDED = {"jamba": "cannot keep packed examples apart", "bloom": "attention interface"}


def open_scorer(folder, **settings):
    with said_notices() as notices:
        return sweep.open_scorer(RunConfig.of(model=folder, precision="fp32", **settings)), " ".join(notices)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", sft_rows(4))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("mixtral"), "mixtral", router_aux_loss_coef=0.5)


@pytest.mark.parametrize("family", [*PACKED, *PADDED])
def test_log_probs_and_gradients_are_the_models_own(family, tmp_path):
    """The sequences are up to 53 tokens long, and every sliding window is 4 or 6."""
    folder, own = save_family(tmp_path, family, **CHANGES.get(family, {}))
    scorer, notices = open_scorer(folder)
    assert scorer.packing.packed == (family in PACKED) and PADDED.get(family, "") in notices
    assert scorer.plan.transform is not None and "fast path" not in notices
    assert (scorer.plan.transform.scale != 1 or scorer.plan.transform.cap is not None) == (family in SHAPED_LOGITS)
    assert sweep.disagreement(scorer, own) is None


@pytest.mark.parametrize("family", ["llama", "lfm2", "mamba"])
def test_an_example_does_not_move_its_neighbour(family, tmp_path):
    scorer, _ = open_scorer(save_family(tmp_path, family)[0])
    long, pair, short = sweep.sample_trees()
    with torch.no_grad():
        beside_long, beside_short = (scorer(build_batch([a, pair], scorer.packing)).log_probs for a in (long, short))
    torch.testing.assert_close(beside_long[-pair.target_count :], beside_short[-pair.target_count :])


@pytest.mark.parametrize("layout", [{}, {"micro_batch_tokens": 1, "gradient_checkpointing": True}, {"packing": False}])
def test_the_balance_loss_is_each_examples_own_in_any_layout(mixtral, rows, layout, tmp_path):
    folder, own = mixtral
    truetune.train(model=folder, data=rows, output_dir=tmp_path, **ONE_SGD_STEP, **layout)
    examples = sequences(folder, rows)
    counts = torch.tensor([float(sum(path["trained"])) for (path,) in examples])
    each = [own(torch.tensor([path["input_ids"]]), output_router_logits=True).aux_loss for (path,) in examples]
    balance = 0.5 * torch.stack(each) @ counts / counts.sum()
    assert step_lines(tmp_path)[0]["balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert_step_matches(tmp_path, folder, sft_loss(own, examples) + balance, own)


def test_a_pairs_prompt_counts_once_in_its_balance_loss(mixtral):
    scorer, _ = open_scorer(mixtral[0], router_aux_loss_coef=2.0)
    trees = sweep.sample_trees()
    packed, padded = (scorer(build_batch(trees, Packing(packed, minimal=False))).balance for packed in (True, False))
    torch.testing.assert_close(packed, padded)
    own = mixtral[1](torch.tensor(trees[0].paths[0].tokens)[None], output_router_logits=True).aux_loss
    torch.testing.assert_close(packed[0], 2 * own)


def test_the_balance_loss_can_be_turned_off_but_not_invented(mixtral, tiny_llama):
    scorer, _ = open_scorer(mixtral[0], router_aux_loss_coef=0.0)
    assert scorer.plan.balance is None and scorer.packing.minimal
    with pytest.raises(InputError, match="has no balance loss"):
        open_scorer(tiny_llama, router_aux_loss_coef=0.1)


def test_a_long_example_does_not_switch_the_positions_of_a_short_one(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    folder, own = save_family(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=52)
    scorer, _ = open_scorer(folder, max_length=64)
    assert scorer.packing.packed and sweep.disagreement(scorer, own) is None


def test_norm_weights_move_in_100_small_bf16_steps(tiny_llama, rows, tmp_path):
    small = {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_steps": 100, "batch_size": 1}
    truetune.train(model=tiny_llama, data=rows, output_dir=tmp_path, precision="bf16", **small)
    moved = (load_file(tmp_path / "model.safetensors")["model.norm.weight"] - 1).abs()
    assert (moved > 0).all() and 5e-4 < moved.max() < 2e-3  # bf16's steps near 1 are 4e-3 and 8e-3


@pytest.mark.parametrize(
    ("family", "dropout", "settings"),
    [
        ("gpt2", {"attn_pdrop": 0.4, "resid_pdrop": 0.4}, {}),
        ("llama", {"attention_dropout": 0.4}, {"packing": False, "gradient_checkpointing": True}),
        ("opt", {"dropout": 0.4, "layerdrop": 0.4}, {"gradient_checkpointing": True}),  # in the block's own code
    ],
)
def test_dpo_runs_without_dropout(family, dropout, settings, tmp_path):
    folder, _ = save_family(tmp_path / "model", family, **dropout)
    data, run = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(2)), tmp_path / "run"
    truetune.train(model=folder, data=data, output_dir=run, precision="fp32", max_steps=2, learning_rate=0, **settings)
    # The second step is measured against the first one's log-probs, so any noise would show.
    assert [line["loss"] for line in step_lines(run)] == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert dropout.items() <= json.loads((run / "config.json").read_text()).items()


@pytest.mark.parametrize("packing", [True, False])
def test_dropout_that_follows_the_layout_is_announced(packing, rows, tmp_path):
    folder = save_model(tmp_path / "model", attention_dropout=0.2)
    with said_notices() as notices:
        truetune.train(model=folder, data=rows, output_dir=tmp_path / "run", max_steps=1, packing=packing)
    assert any("random numbers of its own" in notice for notice in notices) != packing


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_trains_on_text_and_is_saved_whole(family, rows, tmp_path):
    (folder, own), run = save_family(tmp_path / "model", family), tmp_path / "run"
    Path(folder, "processor_config.json").write_text('{"image_seq_length": 4, "chat_template": "old"}')
    truetune.train(model=folder, data=rows, output_dir=run, **ONE_SGD_STEP | {"weight_decay": 0.1})
    assert step_lines(run)[0]["loss"] == pytest.approx(sft_loss(own, sequences(folder, rows)).item(), rel=1e-5)
    after = dict(AutoModelForImageTextToText.from_pretrained(run).named_parameters())
    changed = {name for name, before in own.named_parameters() if not torch.equal(before, after[name])}
    assert changed == {name for name in after if "language_model" in name or "lm_head" in name} != set(after)
    assert json.loads((run / "processor_config.json").read_text()) == {"image_seq_length": 4}


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bert", {"is_decoder": False}, "masked language model"),
        ("bart", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("vit", {}, "no causal language model"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_other_kinds_of_model_are_refused_before_any_weights_load(family, changes, reason, rows, tmp_path):
    tiny_config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        truetune.train(model=str(tmp_path), data=rows, output_dir=tmp_path / "run")


def test_remote_code_runs_only_when_asked(rows, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code=True"):
        truetune.train(model=str(tmp_path), data=rows, output_dir=tmp_path / "run")
    assert not (tmp_path / "ran").exists()


def test_the_result_stops_where_it_was_trained_to_and_keeps_the_rest(rows, tmp_path):
    folder, run = Path(save_model(tmp_path / "model", chat=False)), tmp_path / "run"
    # transformers loads this, and refuses to save it: a temperature without sampling.
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6}')
    truetune.train(model=str(folder), data=rows, output_dir=run, chat_template="chatml", max_steps=1)
    before, after = (json.loads((path / "config.json").read_text()) for path in (folder, run))
    assert after == before | {"eos_token_id": [2, 0]}
    generation = GenerationConfig.from_pretrained(run)
    assert (generation.eos_token_id, generation.temperature) == ([2, 0], 0.6)
    assert json.loads((run / "tokenizer_config.json").read_text())["eos_token"] == "<|im_end|>"
    assert "<|im_start|>" in (run / "chat_template.jinja").read_text()


def test_the_saved_template_renders_as_it_did_in_training(tiny_llama, rows, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ mood }}" + CHATML)
    settings = {"chat_template": str(template), "chat_template_kwargs": {"mood": "quick"}, "max_steps": 1}
    truetune.train(model=tiny_llama, data=rows, output_dir=tmp_path / "run", **settings)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).startswith("quick<|im_")
