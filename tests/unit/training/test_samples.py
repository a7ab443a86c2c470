from unittest.mock import Mock

import torch

import truetune
from tests.helpers.tiny import make_model, save_model, sft_rows
from truetune.core.prompting import Prompting, PromptTokens
from truetune.data.row_encoder import RowEncoder
from truetune.inference.sampler import Sampler
from truetune.training.samples import encode_prompts, write_samples

PLAIN = {"precision": "fp32", "fast_paths": False}


def greedy(model, ids, count):
    for _ in range(count):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-count:]


def test_samples_are_greedy_and_leave_training_as_it_was(tokenizer, tmp_path):
    model = make_model("gpt2", tie_word_embeddings=False).eval()
    (prompt,) = encode_prompts(RowEncoder(Prompting(tokenizer, is_chat=False)), ["the red cat"])
    expected = greedy(model, prompt.ids, 6)
    model.generation_config.update(do_sample=True, repetition_penalty=5.0)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    trainer = truetune.Trainer(model=tmp_path, **PLAIN)
    scorer = trainer.engine.scorer.train()
    state = torch.get_rng_state()
    assert write_samples(trainer, [prompt], 6) == [{"prompt": "the red cat", "answer": tokenizer.decode(expected)}]
    assert scorer.model.training
    assert torch.equal(torch.get_rng_state(), state)
    scorer.base.generation_config.eos_token_id = expected[-1]
    (stopped,) = write_samples(trainer, [prompt], 6)
    assert stopped["answer"] == tokenizer.decode(expected[: expected.index(expected[-1])])


def test_a_sample_stays_within_the_models_positions(tmp_path):
    trainer = truetune.Trainer(model=save_model(tmp_path, "gpt2", max_position_embeddings=32), **PLAIN)
    short, long = write_samples(trainer, [PromptTokens([40] * 3), PromptTokens([40] * 50)], 64)
    assert short["answer"] and long["answer"]


def test_prompts_get_the_template_or_a_start(tokenizer):
    (chat,) = encode_prompts(RowEncoder(Prompting(tokenizer, system_prompt="big")), ["red"])
    expected = "<|im_start|>system\nbig<|im_end|>\n<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(chat.ids) == expected
    (empty,) = encode_prompts(RowEncoder(Prompting(tokenizer, is_chat=False)), [""])
    assert empty.ids == [tokenizer.eos_token_id]


def test_a_sample_that_runs_out_of_memory_costs_no_result(tiny_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Sampler, "sample", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    truetune.train(model=tiny_llama, data=sft_rows(2), output_dir=tmp_path)
    assert (tmp_path / "model.safetensors").is_file()
    assert "No sample answers were written: CUDA out of memory" in capsys.readouterr().err
