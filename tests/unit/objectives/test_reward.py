"""Reward models, beside TRL's RewardTrainer and transformers' own classifier."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import truetune
from tests.helpers.oracle import ONE_SGD_STEP
from tests.helpers.tiny import make_tokenizer, pair_rows, save_model, sft_rows, step_lines
from truetune.config import RunConfig
from truetune.runs.models.reward_model import RewardModel

ENDS_IN_EOS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
ENDS_IN_EOS += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chats(count, seed=0):
    def side(row, name):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[name]}]

    return [{name: side(row, name) for name in ("chosen", "rejected")} for row in pair_rows(count, seed)]


def load(folder, **options):
    return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, **options).eval()


@torch.no_grad()
def scores(model, tokenizer, rows, together):
    texts = [
        tokenizer.apply_chat_template(row[side], tokenize=False) for row in rows for side in ("chosen", "rejected")
    ]
    groups = [texts] if together else [[text] for text in texts]
    return torch.cat([model(**tokenizer(group, padding=True, return_tensors="pt")).logits for group in groups]).view(
        -1, 2
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_loss_and_gradients_are_trls(family, tmp_path):
    from trl import RewardConfig, RewardTrainer

    rows = [row | {"margin": at / 4} for at, row in enumerate(chats(5))]
    settings = {"model": save_model(tmp_path / "base", family), "data": rows, "objective": "reward"} | ONE_SGD_STEP
    start = truetune.train(**settings | {"learning_rate": 0}, output_dir=tmp_path / "start").output_dir
    settings |= {"center_rewards_coefficient": 0.3, "micro_batch_tokens": 60}
    run = truetune.train(**settings, output_dir=tmp_path / "run").output_dir

    config = RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.3, use_cpu=True, bf16=False, report_to=[])
    peer = RewardTrainer(load(start), config, train_dataset=Dataset.from_list(rows))
    loss = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    assert step_lines(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for before, after in zip(peer.model.parameters(), load(run).parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("base", "more"),
    [
        ({}, {}),
        ({"pad_token_id": 2, "tie_word_embeddings": False}, {"chat_template": ENDS_IN_EOS}),
        ({}, {"lora_r": 4}),
        ({"hidden_size": 64}, {"lora_r": 4, "load_in_4bit": True}),
    ],
    ids=["full", "pad-is-eos", "lora", "qlora"],
)
def test_the_result_gives_the_trained_scores(base, more, tmp_path):
    held_out, folder = chats(6, seed=1), tmp_path / "run"
    if template := more.get("chat_template"):
        (tmp_path / "chat.jinja").write_text(template)
        more = {"chat_template": tmp_path / "chat.jinja"}
    settings = {"model": save_model(tmp_path / "base", **base), "data": chats(64), "eval_data": held_out} | more
    result = truetune.train(**settings, objective="reward", epochs=3, lr=5e-3, precision="fp32", output_dir=folder)
    assert result.eval["eval_accuracy"] >= 5 / 6
    assert truetune.evaluate(model=folder, data=held_out) == pytest.approx(result.eval | {"step": 0}, rel=1e-3)
    if "lora_r" in more:
        folder = truetune.export(folder, to=tmp_path / "merged", dequantize="load_in_4bit" in more).path
    for together in (False, True):
        found = scores(load(folder), AutoTokenizer.from_pretrained(folder), held_out, together)
        expected = [result.eval["eval_reward_chosen"], result.eval["eval_reward_rejected"]]
        assert found.mean(0).tolist() == pytest.approx(expected, abs=2e-3)


def test_a_pairs_prompt_is_computed_once_and_a_trainer_gives_its_scores(tiny_llama, capsys):
    trainer, rows, widths = truetune.Trainer(model=tiny_llama, objective="reward", precision="fp32"), chats(1), []
    assert "unusual" not in capsys.readouterr().err
    expected = scores(copy.deepcopy(trainer.model), trainer.tokenizer, rows, together=False)
    trainer.model.model.norm.register_forward_hook(lambda _, __, hidden: widths.append(hidden.shape[:2].numel()))
    torch.testing.assert_close(torch.stack(trainer.log_probs(rows)), expected, atol=1e-5, rtol=1e-4)
    chosen, rejected = (trainer.tokenizer.apply_chat_template(chat)["input_ids"] for chat in rows[0].values())
    shared = next(at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    assert widths == [len(chosen) + len(rejected) - shared]


def test_what_cannot_be_scored_is_named(tiny_llama):
    settings = {"model": tiny_llama, "objective": "reward"}
    with pytest.raises(truetune.InputError, match="`margin` is 'wide'"):
        truetune.inspect(**settings, data=[chats(1)[0] | {"margin": "wide"}])
    with pytest.raises(truetune.InputError, match="cannot train objective reward"):
        truetune.inspect(**settings, data=sft_rows(2))
    assert "cannot cut" in " ".join(truetune.inspect(**settings, data=chats(9), max_length=24).problems())
    assert truetune.plan(**settings, data=chats(4), lora_r=2).trained_parameters == 2048 + 32


@pytest.mark.parametrize("adapter", [{}, {"lora_r": 2}], ids=str)
def test_a_reward_model_scores_generated_answers(adapter, tiny_llama, tmp_path):
    judge = truetune.train(
        model=tiny_llama, data=chats(4), objective="reward", lr=0.01, output_dir=tmp_path / "judge", **adapter
    )
    prompts = [{"prompt": row["chosen"][:1]} for row in chats(3)]
    found = truetune.evaluate(
        model=tiny_llama, data=prompts, reward_funcs=str(judge.output_dir), max_completion_length=4
    )
    tokenizer, expected = AutoTokenizer.from_pretrained(judge.output_dir), []
    loader = AutoPeftModelForSequenceClassification if adapter else AutoModelForSequenceClassification
    model = loader.from_pretrained(judge.output_dir, num_labels=1, pad_token_id=tokenizer.pad_token_id).eval()
    for row, line in zip(
        prompts, truetune.Trainer(model=tiny_llama).sample(prompts, temperature=0, max_completion_length=4), strict=True
    ):
        chat = [*row["prompt"], {"role": "assistant", "content": line["completion"]}]
        expected.append(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
    assert found["eval_reward"] == pytest.approx(sum(expected) / 3, abs=1e-4)
    with pytest.raises(truetune.InputError, match="not a sequence classifier"):
        truetune.evaluate(model=tiny_llama, data=prompts, reward_funcs=tiny_llama)


@pytest.mark.parametrize("adapter", [{}, {"lora_r": 2}], ids=str)
def test_a_reward_model_is_in_the_plan_and_may_not_change_within_a_run(adapter, tiny_llama, tmp_path):
    judge = truetune.Trainer(model=tiny_llama, objective="reward", **adapter)
    settings = {"model": tiny_llama, "data": [{"prompt": row["chosen"][:1]} for row in chats(2)], "device": "cpu"}
    settings |= {"reward_funcs": str(judge.save(tmp_path / "judge")), "num_generations": 2, "max_completion_length": 3}
    assert truetune.plan(**settings).parts["reward models"] == 4 * load(tiny_llama, num_labels=1).num_parameters()
    for steps in (1, 2):
        truetune.train(**settings, max_steps=steps, output_dir=tmp_path / "run")
    judge.forward_backward(chats(2))
    judge.optim_step(0.01)
    judge.save(tmp_path / "judge")
    with pytest.raises(truetune.InputError, match="the reward model judge has changed"):
        truetune.train(**settings, max_steps=3, output_dir=tmp_path / "run")


def test_a_reward_model_reads_the_text_of_a_prompt_with_images(tiny_llama, tmp_path, capsys):
    judge = RewardModel(str(truetune.Trainer(model=tiny_llama, objective="reward").save(tmp_path)), RunConfig())
    parts = [{"type": "image"}, {"type": "text", "text": "red cat"}]
    with_image, plain = judge([[{"role": "user", "content": parts}], "red cat"], ["runs"] * 2)
    assert with_image == pytest.approx(plain) and "does not see its images" in capsys.readouterr().err


def classifier(folder, family, template=ENDS_IN_EOS, **sizes):
    tokenizer, small = make_tokenizer(), {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        family, vocab_size=len(tokenizer), num_labels=1, num_attention_heads=2, **small | sizes
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return RewardModel(str(folder), RunConfig()), tokenizer


@pytest.mark.parametrize("pad", [None, 2, 50])
def test_anothers_classifier_gives_its_own_scores(tmp_path, pad):
    (judge, tokenizer), rows = classifier(tmp_path, "llama", pad_token_id=pad), [row["chosen"] for row in chats(4)]
    alone = [load(tmp_path)(**tokenizer.apply_chat_template(row, return_tensors="pt")).logits.item() for row in rows]
    assert judge([row[:1] for row in rows], [row[1:] for row in rows]) == pytest.approx(alone, abs=1e-6)
    assert judge(["cat"], ["a<|im_<|im_end|>end|>b"]) == judge(["cat"], ["ab"])


def test_a_long_chat_is_cut_to_the_positions_that_roberta_can_use(tmp_path, capsys):
    judge, _ = classifier(tmp_path, "roberta", None, max_position_embeddings=34)
    assert len(judge(["cat", "cat"], ["dog " * 99, "dog"])) == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "reads 32 tokens" in said and "1 of 2 so far" in said
    judge(["cat"] * 3, ["dog " * 99] * 3)
    assert "4 of 5 so far" in " ".join(capsys.readouterr().err.split())


def test_every_loader_gets_an_adapters_trained_score_layer(tiny_llama, tmp_path):
    """On transformers 5.17, its own loader finds the layer by another name than peft's does."""
    trainer = truetune.Trainer(model=tiny_llama, objective="reward", lora_r=2, precision="fp32", fast_paths=False)
    rows = chats(2)
    trainer.forward_backward(rows)
    trainer.optim_step(0.05)
    folder = trainer.save(tmp_path)
    options = {"num_labels": 1, "pad_token_id": trainer.tokenizer.pad_token_id}
    for loader in (AutoModelForSequenceClassification, AutoPeftModelForSequenceClassification):
        found = scores(loader.from_pretrained(folder, **options).eval(), trainer.tokenizer, rows, together=False)
        torch.testing.assert_close(found, torch.stack(trainer.log_probs(rows)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("rank", [2, None], ids=["continued", "merged"])
@pytest.mark.parametrize(
    ("tied", "earlier"),
    [
        (True, {"new_tokens": ["<mark>"]}),
        (False, {"new_tokens": ["<mark>"]}),
        (True, {"modules_to_save": ["lm_head"]}),
        (False, {"lora_target_modules": ["q_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_a_reward_model_starts_as_a_language_models_adapter(tied, earlier, rank, tmp_path):
    plain = {"precision": "fp32", "fast_paths": False}
    sft = truetune.Trainer(model=save_model(tmp_path / "base", tie_word_embeddings=tied), lora_r=2, **earlier, **plain)
    sft.forward_backward([{"prompt": "red <mark>", "completion": "cat <mark> runs"}])
    sft.optim_step(0.05)
    judge = truetune.Trainer(model=sft.save(tmp_path / "sft"), objective="reward", lora_r=rank, **plain)
    ids = torch.tensor([sft.tokenizer.encode("red <mark> cat")])
    with torch.no_grad():
        ours, theirs = (each.model(input_ids=ids, output_hidden_states=True).hidden_states[-1] for each in (judge, sft))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    judge.forward_backward(chats(2))
    judge.optim_step(0.01)
    again = truetune.Trainer(model=judge.save(tmp_path / "judge"), num_train_epochs=0, **plain)
    torch.testing.assert_close(again.log_probs(chats(2)), judge.log_probs(chats(2)), atol=1e-5, rtol=1e-4)
