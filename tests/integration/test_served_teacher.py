"""Distillation from a teacher behind a server, against the same teacher's own forward."""

import pytest
import torch

import truetune
from tests.helpers import oracle, vllm_stand_in
from tests.helpers.tiny import make_tokenizer, save_model, sft_rows, step_lines
from tests.helpers.vllm_stand_in import StandIn
from tests.integration.test_serve import serving
from truetune.training.frozen.served import ServedTeacher

ROWS = sft_rows(5)
RUN = oracle.ONE_SGD_STEP | {"data": ROWS, "micro_batch_tokens": 64, "max_length": 128}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), hidden_size=64, seed=1)


@pytest.fixture(scope="module")
def urls(teacher):
    with serving(truetune.Chat(teacher)) as client, vllm_stand_in.serving(StandIn(teacher)) as url:
        yield {"truetune": str(client.base_url), "vllm": url}


def reverse_kl(model, teacher, paths, k):
    """Over the teacher's k likeliest tokens, and one outcome for the rest."""
    ours, theirs = (
        torch.cat(
            [each(torch.tensor([ids])).logits[0, :-1][torch.tensor(trained[1:]).bool()] for ids, trained in paths]
        )
        for each in (model, oracle.load(teacher).requires_grad_(False))
    )
    tops = (each.softmax(1).gather(1, theirs.topk(k).indices) for each in (ours, theirs))
    ours, theirs = (torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in tops)
    return (ours * (ours / theirs).log()).sum(1).mean()


@pytest.mark.parametrize(
    ("server", "settings"),
    [("vllm", {}), ("truetune", {"teacher_top_k": 50, "lmbda": 1, "max_completion_length": 6})],
)
def test_the_update_is_that_of_the_teachers_own_forward(
    tiny_llama, teacher, urls, tmp_path, monkeypatch, server, settings
):
    paths = []
    values = ServedTeacher.values

    def noted(self, step, places):
        paths.extend((path.tokens.tolist(), path.trained.tolist()) for tree in step.trees for path in tree.paths)
        return values(self, step, places)

    monkeypatch.setattr(ServedTeacher, "values", noted)
    truetune.train(model=tiny_llama, teacher_base_url=urls[server], output_dir=tmp_path, **RUN, **settings)
    assert step_lines(tmp_path)[0].get("sampled", 0) == settings.get("lmbda", 0)
    model = oracle.load(tiny_llama)
    loss = reverse_kl(model, teacher, paths, settings.get("teacher_top_k", 20))
    oracle.assert_step_matches(tmp_path, tiny_llama, loss, model)
    with pytest.raises(truetune.InputError, match="not called unasked"):
        truetune.evaluate(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_top_k": 21}, "--max-logprobs 21"),
        ({"temperature": 2}, "temperature"),
        ({"teacher_model": "other"}, "teacher_model"),
        ({"lmbda": 1, "max_length": 512}, "scores up to 511 tokens"),
    ],
)
def test_what_a_server_cannot_give_is_refused(tiny_llama, urls, tmp_path, settings, message):
    with pytest.raises(truetune.InputError, match=message):
        truetune.train(model=tiny_llama, teacher_base_url=urls["vllm"], output_dir=tmp_path, **RUN | settings)


@pytest.mark.parametrize("server", ["vllm", "truetune"])
def test_a_teacher_with_another_tokenizer_is_refused(urls, tmp_path, server):
    student = save_model(tmp_path / "student", vocab_size=400)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(390 - len(tokenizer))])
    tokenizer.save_pretrained(student)
    with pytest.raises(truetune.InputError, match="another tokenizer than the student"):
        truetune.train(model=student, teacher_base_url=urls[server], output_dir=tmp_path / "run", **RUN)


def test_a_run_goes_on_with_its_teacher_at_any_address_and_with_no_other(tiny_llama, urls, tmp_path):
    settings = RUN | {"model": tiny_llama, "output_dir": tmp_path, "save_steps": 1}
    truetune.train(**settings, teacher_base_url=urls["vllm"])
    settings["max_steps"] = 2
    with (
        vllm_stand_in.serving(StandIn(tiny_llama)) as other,
        pytest.raises(truetune.InputError, match="another teacher than this run began with"),
    ):
        truetune.train(**settings, teacher_base_url=other)
    truetune.train(**settings, teacher_base_url=urls["truetune"])
    assert len(step_lines(tmp_path)) == 2
