"""An export keeps its run's gain, as plain transformers measures it on the run's held-out rows."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import truetune
from tests.helpers.tiny import make_model, make_tokenizer, pair_rows, save_model, sft_rows, write_jsonl
from tests.unit.exporting.test_export import with_rounded_weights
from truetune.exporting.drift import Drift
from truetune.model.weights.lazy import value_of
from truetune.model.writing.rounding import rounded_at_random
from truetune.notices import recorded_notices

QUICK = {"precision": "fp32", "fast_paths": False, "device": "cpu", "sample_max_new_tokens": 1, "batch_size": 8}
SYSTEM = "the slow river sings"


def loaded(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).float().eval()


@torch.no_grad()
def answer_log_probs(model, prompt, answer):
    tokenizer = make_tokenizer()
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    asked = tokenizer.apply_chat_template(chat if SYSTEM else chat[1:], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor(asked + tokenizer.encode(f"{answer}<|im_end|>"))
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(asked) - 1 :, 0]


def held_out_loss(model):
    return -float(torch.cat([answer_log_probs(model, *row.values()) for row in sft_rows(8, seed=1)]).double().mean())


def share_kept(base, run, export, measure=held_out_loss):
    return (measure(base) - measure(export)) / (measure(base) - measure(run))


def exported(run, to, **options):
    with recorded_notices() as notices:
        result = truetune.export(run, to, **options)
    return result, {notice.code: notice.text for notice in notices}


def train(folder, base, **settings):
    data = {"data": write_jsonl(folder / "rows.jsonl", sft_rows(32)), "system_prompt": SYSTEM}
    data["eval_data"] = write_jsonl(folder / "held.jsonl", sft_rows(8, seed=1))
    return truetune.train(model=base, output_dir=folder / "run", **data | QUICK | settings).output_dir


@pytest.fixture(scope="module")
def gentle(tmp_path_factory):
    """A bf16 base, its full fine-tune at 1e-6, and what that run said."""
    folder = tmp_path_factory.mktemp("gentle")
    make_model(hidden_size=128, intermediate_size=256).bfloat16().save_pretrained(folder / "base")
    make_tokenizer().save_pretrained(folder / "base")
    with recorded_notices() as notices:
        run = train(folder, folder / "base", learning_rate=1e-6, max_steps=24, lr_scheduler_type="constant")
    for data in folder.glob("*.jsonl"):  # the run has kept what an export needs of it
        data.unlink()
    return folder / "base", run, {notice.code for notice in notices}


def test_bf16_keeps_a_small_update(gentle, tmp_path):
    base, run, _ = gentle
    naive = share_kept(loaded(base), loaded(run), loaded(run, torch.bfloat16))
    result, said = exported(run, tmp_path / "a", dtype="bf16")
    kept = share_kept(loaded(base), loaded(run), loaded(result.path))
    assert naive < 0.4 and kept == pytest.approx(1, abs=0.15)
    assert result.gain_kept == pytest.approx(kept, abs=0.005) and f"only {naive:.0%}" in said["rounded_at_random"]
    assert dict(result.lines())["keeps"] == f"{result.gain_kept:.0%} of the run's gain, on 8 held-out rows"
    again = truetune.export(run, tmp_path / "b", dtype="bf16")
    assert (again.path / "model.safetensors").read_bytes() == (result.path / "model.safetensors").read_bytes()
    assert "held.jsonl" in (run / "verdict.json").read_text()  # it quotes rows, as the two files of tokens do
    assert not {"probe.jsonl", "calibration.jsonl", "verdict.json"} & set(result.files)


def test_fp32_files_come_with_what_an_engine_in_bf16_keeps(gentle, tmp_path):
    base, run, said_by_the_run = gentle
    naive = share_kept(loaded(base), loaded(run), loaded(run, torch.bfloat16))
    result, said = exported(run, tmp_path / "out")
    assert result.dtype == "fp32" and result.gain_kept == pytest.approx(1, abs=1e-3)
    assert f"in bf16 keeps only {naive:.0%}" in said["small_update"] and "small_update" in said_by_the_run


def test_gguf_keeps_a_small_update(gentle, tmp_path):
    pytest.importorskip("gguf")
    result, said = exported(gentle[1], tmp_path / "out", format="gguf")
    assert "rounded_at_random" in said and result.gain_kept == pytest.approx(1, abs=0.1)


def test_with_no_base_to_measure_by_the_rounding_is_still_unbiased(gentle, tmp_path):
    base, run, _ = gentle
    alone = shutil.copytree(run, tmp_path / "alone")
    (alone / "run.yaml").write_text((run / "run.yaml").read_text().replace(str(base), str(tmp_path / "gone")))
    result, said = exported(alone, tmp_path / "out", dtype="bf16")
    assert result.gain_kept is None and "gain_not_measured" in said
    assert "gain_not_measured" in exported(alone, tmp_path / "unrounded")[1]
    assert share_kept(loaded(base), loaded(run), loaded(result.path)) == pytest.approx(1, abs=0.15)


def test_a_preference_runs_gain_is_its_margin(tiny_llama, tmp_path):
    rows = pair_rows(8)
    run = train(tmp_path, tiny_llama, data=rows, eval_data=None, lora_r=2, learning_rate=1e-3, max_steps=3)

    def margin(model):
        chosen, rejected = (
            sum(float(answer_log_probs(model, row["prompt"], row[side]).sum()) for row in rows)
            for side in ("chosen", "rejected")
        )
        return chosen - rejected

    result = truetune.export(run, tmp_path / "out", dtype="bf16")
    trained = PeftModel.from_pretrained(loaded(tiny_llama), run)
    kept = share_kept(loaded(tiny_llama), trained, loaded(result.path), margin)
    assert result.gain_kept == pytest.approx(kept, abs=1e-3) and "8 training rows" in dict(result.lines())["keeps"]


@pytest.mark.parametrize(("steps", "into"), [(2, "merged_into_original"), (40, "merged_into_quantized")])
def test_qlora_takes_the_merge_that_keeps_more(tmp_path, steps, into):
    pytest.importorskip("bitsandbytes")
    base = save_model(tmp_path / "base", hidden_size=64)
    if into == "merged_into_original":  # a base that knows the rows, so that quantising it costs more than a run wins
        (tmp_path / "first").mkdir()
        base = train(tmp_path / "first", base, data=sft_rows(8, seed=1), learning_rate=1e-2, max_steps=12)
    rate = 1e-4 if into == "merged_into_original" else 2e-2
    run = train(
        tmp_path, base, data=sft_rows(8, seed=1), lora_r=4, load_in_4bit=True, learning_rate=rate, max_steps=steps
    )
    losses = {
        "merged_into_original": held_out_loss(PeftModel.from_pretrained(loaded(base), run)),
        "merged_into_quantized": held_out_loss(
            PeftModel.from_pretrained(with_rounded_weights(base, "load_in_4bit"), run)
        ),
    }
    result, said = exported(run, tmp_path / "out")
    assert min(losses, key=losses.get) == into and into in said
    assert held_out_loss(loaded(result.path)) == pytest.approx(losses[into], rel=1e-4)


def test_a_template_that_loses_the_system_prompt_is_named(gentle, tmp_path, monkeypatch):
    assert "export_prompted_otherwise" not in exported(gentle[1], tmp_path / "right")[1]
    monkeypatch.setattr("truetune.model.spec.put_defaults", lambda *_: None)
    assert SYSTEM in exported(gentle[1], tmp_path / "wrong")[1]["export_prompted_otherwise"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_at_random_is_right_on_average_and_goes_to_a_neighbour(dtype):
    step = torch.finfo(dtype).eps  # between 1 and 2
    values = torch.tensor([1 + step / 8, -1 - step * 7 / 8, 1.5, 0.0, 1 - step / 16]).repeat(20_000, 1)
    rounded = value_of(rounded_at_random("name", values, dtype))
    assert torch.equal(rounded, rounded.to(dtype).float()) and (rounded - values).abs().max() < step
    torch.testing.assert_close(rounded.double().mean(0), values[0].double(), atol=step / 100, rtol=0)
    assert value_of(rounded_at_random("name", torch.tensor([1e6]), torch.float16)) == 1e6  # for the writer to refuse


@pytest.mark.parametrize(
    ("kl", "agreement", "notable"),
    [(0.02, 1.0, True), (0.008, 0.97, True), (0.008, 0.995, False), (1e-6, 0.9, False), (float("nan"), 1.0, True)],
)
def test_rounding_that_changes_answers_is_notable_and_a_broken_tie_is_not(kl, agreement, notable):
    assert Drift(kl, agreement, tokens=200).is_notable == notable
