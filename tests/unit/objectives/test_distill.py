"""Distillation, beside TRL's loss and the divergences written out on both models' whole logits."""

import shutil

import pytest
import torch
from torch.nn.functional import kl_div

import truetune
from tests.helpers import oracle
from tests.helpers.tiny import make_model, make_tokenizer, pair_rows, save_model, sft_rows, step_lines

ROWS = sft_rows(5)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), hidden_size=64, seed=1)


def paths(model, data=ROWS):
    found = [path for row in oracle.sequences(model, data) for path in row]
    return [(torch.tensor([path["input_ids"]]), torch.tensor([path["trained"][1:]]).bool()) for path in found]


def logits(model, sequences):
    return torch.cat([model(ids).logits[:, :-1][trained] for ids, trained in sequences])


def distil(student, teacher, folder, **more):
    settings = {"model": student, "teacher_model": teacher, "data": ROWS, "micro_batch_tokens": 64}
    return truetune.train(**settings | oracle.ONE_SGD_STEP | more, output_dir=folder).output_dir


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (1, 1), (0.3, 2)])
def test_the_loss_and_gradients_are_trls(tiny_llama, teacher, tmp_path, beta, temperature):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    models, sequences = [oracle.load(tiny_llama), oracle.load(teacher).requires_grad_(False)], paths(tiny_llama)
    hidden = [torch.cat([each.model(ids)[0][:, :-1] for ids, _ in sequences], 1) for each in models]
    mask = torch.cat([trained for _, trained in sequences], 1)
    heads = (each.lm_head.weight for each in models)
    loss, *_ = _chunked_divergence_loss(*hidden, *heads, mask, beta, temperature=temperature)
    oracle.assert_step_matches(
        distil(tiny_llama, teacher, tmp_path, beta=beta, temperature=temperature), tiny_llama, loss, models[0]
    )


def test_soft_caps_padding_rows_plain_text_and_a_cross_entropy_term(tmp_path):
    capped = {"final_logit_softcapping": 1.5, "head_dim": 8}
    student = save_model(tmp_path / "student", "gemma2", vocab_size=400, **capped)
    teacher, text = save_model(tmp_path / "teacher", "gemma2", seed=1, **capped), [{"text": ROWS[0]["completion"]}]
    model, sequences = oracle.load(student), paths(student, text)
    ours, theirs = logits(model, sequences), logits(oracle.load(teacher), sequences).detach()
    loss = kl_div(ours[:, :384].log_softmax(1), theirs.log_softmax(1), log_target=True, reduction="batchmean")
    loss += 0.5 * torch.nn.functional.cross_entropy(ours, sequences[0][0][0, 1:])
    oracle.assert_step_matches(
        distil(student, teacher, tmp_path / "run", data=text, beta=0, sft_weight=0.5), student, loss, model
    )


@pytest.mark.parametrize("beta", [0, 1])
def test_the_top_k_and_their_rest_are_stored_once(tiny_llama, teacher, tmp_path, beta):
    model, sequences = oracle.load(tiny_llama), paths(tiny_llama)
    ours, theirs = logits(model, sequences).softmax(1), logits(oracle.load(teacher), sequences).softmax(1).detach()
    tops = (each.gather(1, theirs.topk(8).indices) for each in (ours, theirs))
    ours, theirs = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops)
    first, second = (ours, theirs) if beta else (theirs, ours)
    loss = (first * (first / second).log()).sum(1).mean()
    oracle.assert_step_matches(
        distil(tiny_llama, teacher, tmp_path, beta=beta, teacher_top_k=8), tiny_llama, loss, model
    )
    assert len(list((tmp_path / "teacher").iterdir())) == 1


def test_an_adapter_on_the_head_and_a_quantised_teacher(tiny_llama, teacher, tmp_path):
    more = {"lora_r": 4, "lora_target_modules": ["q_proj", "lm_head"], "max_steps": 3}
    exact = step_lines(distil(tiny_llama, teacher, tmp_path / "exact", **more))
    rounded = step_lines(distil(tiny_llama, teacher, tmp_path / "rounded", **more, teacher_quantization="8bit"))
    ours, theirs = (logits(oracle.load(name), paths(tiny_llama)).log_softmax(1) for name in (tiny_llama, teacher))
    assert exact[0]["loss"] == pytest.approx((ours.exp() * (ours - theirs)).sum(1).mean().item(), rel=1e-4)
    assert exact[2]["loss"] < exact[0]["loss"]
    assert 0 < abs(rounded[0]["loss"] / exact[0]["loss"] - 1) < 0.01


def test_another_tokenizer_is_refused_before_any_weights_load(tiny_llama, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["pebble"])
    tokenizer.save_pretrained(tmp_path)
    make_model().config.save_pretrained(tmp_path)
    with pytest.raises(truetune.InputError, match=r"'pebble'.*truetune generate"):
        distil(tiny_llama, tmp_path, tmp_path / "run")


@pytest.mark.parametrize("data", [ROWS, [{"prompt": row["prompt"]} for row in ROWS]], ids=["answers", "prompts"])
def test_the_student_learns_on_its_own_samples(tiny_llama, teacher, tmp_path, data):
    model, sequences = oracle.load(tiny_llama), []
    for ids, trained in paths(tiny_llama):  # top_k 1 makes the samples greedy
        prompt = ids[:, : int(trained.int().argmax()) + 1]
        written = model.generate(prompt, max_new_tokens=6, do_sample=False)
        sequences.append((written, torch.arange(1, written.shape[1])[None] >= prompt.shape[1]))
    ours, theirs = (logits(each, sequences).log_softmax(1) for each in (model, oracle.load(teacher)))
    loss = (ours.exp() * (ours - theirs.detach())).sum(1).mean()
    run = distil(tiny_llama, teacher, tmp_path, data=data, eval_data=data, lmbda=1, top_k=1, max_completion_length=6)
    oracle.assert_step_matches(run, tiny_llama, loss, model)


def test_what_an_aborted_start_stored_serves_no_other_run(tiny_llama, teacher, tmp_path):
    other = {"teacher_model": tiny_llama, "temperature": 3, "data": sft_rows(5, seed=1)}
    first = distil(tiny_llama, teacher, tmp_path / "first", teacher_top_k=8)
    (file,) = (first / "teacher").iterdir()
    for name, value in other.items():
        shutil.copytree(first / "teacher", tmp_path / name / "teacher")
        again = distil(tiny_llama, teacher, tmp_path / name, teacher_top_k=8, **{name: value})
        assert (again / "teacher" / file.name).read_bytes() != file.read_bytes(), name
    written = file.stat().st_mtime_ns
    distil(tiny_llama, teacher, first, teacher_top_k=8, max_steps=2)
    assert len(step_lines(first)) == 2 and file.stat().st_mtime_ns == written


@pytest.mark.parametrize(("setting", "rows"), [("teacher_model", ROWS), ("ref_model", pair_rows(3))])
def test_a_frozen_model_that_cannot_score_the_rows_is_refused(tiny_llama, tmp_path, setting, rows):
    make_tokenizer().save_pretrained(tmp_path)
    unfit = {"is a classifier": {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}}
    for words, config in (unfit | {"has 8 positions": {"max_position_embeddings": 8}}).items():
        make_model(**config).config.save_pretrained(tmp_path)
        with pytest.raises(truetune.InputError, match=f"{setting}: .* {words}"):
            truetune.plan(model=tiny_llama, data=rows, **{setting: tmp_path})


def test_logits_that_change_in_an_unknown_way_are_refused(tiny_llama, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr("truetune.kernels.findings.find_transform", lambda *_: None)
    with pytest.raises(truetune.InputError, match=f"{teacher} cannot take part"):
        distil(tiny_llama, teacher, tmp_path)
    with pytest.raises(truetune.InputError, match=f"{tiny_llama} cannot take part"):
        truetune.Trainer(model=tiny_llama, teacher_model=teacher).forward_backward(ROWS)


def test_a_layout_that_cannot_sample_is_refused_before_any_weights_load(tiny_llama, teacher):
    with pytest.raises(truetune.InputError, match="with context_parallel_size: the student cannot sample"):
        truetune.plan(model=tiny_llama, teacher_model=teacher, data=ROWS, lmbda=0.5, context_parallel_size=2)


def test_the_student_samples_no_padding_row(teacher, tmp_path):
    student = save_model(tmp_path / "student", vocab_size=4000)
    (line,) = step_lines(distil(student, teacher, tmp_path / "run", lmbda=1, max_completion_length=4))
    assert line["sampled"] == 1 and line["loss"] > 0


def test_held_out_prompts_get_the_same_answers_at_any_batch_size(tiny_llama, teacher):
    prompts = [{"prompt": row["prompt"]} for row in ROWS]
    settings = {"model": tiny_llama, "teacher_model": teacher, "data": prompts, "lmbda": 1, "max_completion_length": 6}
    whole, in_twos = (truetune.evaluate(**settings, batch_size=size) for size in (len(ROWS), 2))
    assert in_twos == pytest.approx(whole, rel=1e-5)
