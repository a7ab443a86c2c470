"""`Trainer.sample`, alone and on several ranks."""

import pytest
import torch

import truetune
from tests.helpers.tiny import read_jsonl, save_model, sft_rows, write_jsonl
from tests.helpers.workers import on_workers, train_on

PROMPTS = ["red cat", [{"role": "user", "content": "the big dog runs"}], [7, 8, 9]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its many stop tokens give the completions different lengths."""
    return save_model(tmp_path_factory.mktemp("stops"), eos_token_id=list(range(2, 40)))


def program(model, layout):
    trainer = truetune.Trainer(model=model, precision="fp32", optim="sgd", max_completion_length=12, **layout)
    lines = [trainer.sample(PROMPTS[:1], num_generations=2)]  # a rank has nothing to do
    trainer.forward_backward(sft_rows(2))
    lines.append(trainer.sample(PROMPTS, num_generations=3))
    trainer.forward_backward(sft_rows(2, seed=1))
    trainer.optim_step(1.0)
    lines.append(trainer.sample(PROMPTS, temperature=0))
    own = PROMPTS if trainer.world.size == 1 else [PROMPTS[:2], PROMPTS[2:]][trainer.world.rank]
    return trainer, lines, [line["completion_ids"] for line in trainer.sample(own, top_p=0.9)]


def results(model, layout):
    return program(model, layout)[1:]


@pytest.fixture(scope="module")
def alone(model):
    return program(model, {})


def test_samples_come_from_the_trained_weights(alone):
    trainer, (_, sampled, greedy), _ = alone
    assert [line["row"] for line in sampled] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert len({line["completion"] for line in sampled}) > 6 and {line["finished"] for line in sampled} == {True, False}
    for line in greedy:
        ids = torch.tensor([line["prompt_ids"]])
        output = trainer.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, pad_token_id=0)
        assert line["completion_ids"] == output[0, ids.shape[1] :].tolist()
    for prompts, options, said in [
        ("red", {}, "list of"),
        (["red"], {"top_p": 2}, "top_p"),
        ([], {"lora_r": 2}, "lora_r"),
    ]:
        with pytest.raises(truetune.InputError, match=said):
            trainer.sample(prompts, **options)


@pytest.mark.parametrize("layout", [{"max_num_seqs": 2}, {"fsdp": True}], ids=["ddp", "fsdp"])
def test_every_layout_gives_the_same_samples(alone, model, layout):
    first, second = on_workers(2, results, model, layout, timeout=150)
    assert isinstance(first, tuple), first
    assert first[0] == second[0] == alone[1]
    assert first[1] + second[1] == alone[2]


def test_a_sharded_run_writes_the_samples_of_one_process(tiny_llama, tmp_path):
    run = {"model": tiny_llama, "data": write_jsonl(tmp_path / "rows.jsonl", sft_rows(4)), "precision": "fp32"}
    run |= {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_steps": 0, "fast_paths": False}
    run |= {"sample_prompts": ["red cat", "the big dog", "runs"], "sample_steps": 1, "sample_max_new_tokens": 4}
    truetune.train(**run, output_dir=tmp_path / "alone")
    train_on(2, **run, output_dir=tmp_path / "sharded", fsdp=True)
    samples = read_jsonl(tmp_path / "sharded" / "samples.jsonl")
    assert [sample["step"] for sample in samples] == [1, 1, 1, 2, 2, 2]
    assert samples == read_jsonl(tmp_path / "alone" / "samples.jsonl")
