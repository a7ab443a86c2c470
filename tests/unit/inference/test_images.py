import io
import signal

import pytest
import torch

import truetune
from tests.helpers.oracle import ONE_SGD_STEP
from tests.helpers.tiny import read_jsonl, step_lines
from tests.helpers.vision import Own, image_rows, picture, save_vision_model
from truetune.chat import Chat
from truetune.cli.main import main
from truetune.errors import InputError


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma3"])
def test_prompts_in_one_batch_get_the_models_own_answers(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, (_, rows) = save_vision_model(tmp_path / "model", family), image_rows(tmp_path)
    found = truetune.Trainer(model=model, precision="fp32").sample(rows, temperature=0, max_completion_length=5)
    own = Own(model, tmp_path)
    assert [line["completion_ids"] for line in found] == [own.greedy(row, 5) for row in rows]


def test_an_adapter_its_samples_its_export_and_chat_agree(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, (data, rows) = save_vision_model(tmp_path / "model", "qwen3_vl"), image_rows(tmp_path)
    settings = ONE_SGD_STEP | {"lora_r": 2, "freeze_vision_tower": False, "sample_max_new_tokens": 6}
    truetune.train(model=model, data=data, output_dir="run", processor_kwargs={"max_pixels": 512}, **settings)
    assert main(["export", "run", "--to", "merged"]) == 0
    own, before = Own("merged", tmp_path), Own(model, tmp_path)
    assert own.inputs(rows[0])["input_ids"].numel() < before.inputs(rows[0])["input_ids"].numel()
    assert not own.model.model.visual.merger.linear_fc1.weight.equal(before.model.model.visual.merger.linear_fc1.weight)

    words = next(part["text"] for part in rows[0]["prompt"][0]["content"] if "text" in part)
    expected = own.processor.tokenizer.decode(own.greedy(rows[0], 6))
    sample = read_jsonl("run/samples.jsonl")[0]
    assert sample["answer"] == expected and "[image: 0.png" in sample["prompt"]
    asked = [{"role": "user", "content": [{"type": "image", "image": picture(0)}, {"type": "text", "text": words}]}]
    assert Chat("run").answer(asked, max_new_tokens=6) == expected

    lines = truetune.generate(model="merged", data=data, max_completion_length=6, precision="fp32")
    assert [line["completion_ids"] for line in lines] == [own.greedy(row, 6) for row in rows]

    capsys.readouterr()
    assert main(["chat", "merged", "--image", "0.png", "--prompt", words, "--max_new_tokens", "6"]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image 0.png\n{words}\n"))
    assert main(["chat", "merged", "--max_new_tokens", "6"]) == 0
    assert capsys.readouterr().out == f"{truetune.console.printable(expected)}\n" * 2


def test_generated_lines_keep_their_images(tmp_path):
    model, (_, rows) = save_vision_model(tmp_path / "model", "qwen3_vl"), image_rows(tmp_path, images=((0, 1),))
    rows = [rows[0] | {"images": [tmp_path / "0.png", picture(1)]}, {"prompt": "red", "image": picture(2)}]
    settings, output = {"model": model, "max_completion_length": 2}, tmp_path / "elsewhere/answers.jsonl"
    lines = truetune.generate(**settings, data=rows, output_file=output)
    assert lines[0]["images"][0] == str(tmp_path / "0.png")
    assert lines[1]["messages"][0]["content"] == [{"type": "image"}, {"type": "text", "text": "red"}]
    trainer = truetune.Trainer(**settings)
    assert trainer.sample(read_jsonl(output)) == trainer.sample(rows)
    assert truetune.inspect(model=model, data=output).summary.images == 3


def odd(completion_ids, prompts, **_):
    assert all(
        isinstance(prompt[-1]["content"], str) or {"type": "image"} in prompt[-1]["content"] for prompt in prompts
    )
    return [float(sum(ids) % 2) for ids in completion_ids]


def test_grpo_has_the_gradient_of_the_models_own_forward_and_resumes(tmp_path):
    model, (data, rows) = (
        save_vision_model(tmp_path / "model", "qwen3_vl"),
        image_rows(tmp_path, images=((0,), (), (4, 1))),
    )
    settings = ONE_SGD_STEP | {"model": model, "data": data, "reward_funcs": [odd], "batch_size": 3, "max_steps": 2}
    settings |= {"num_generations": 4, "max_completion_length": 4, "num_iterations": 2, "learning_rate": 0.01}
    truetune.train(output_dir=tmp_path / "whole", **settings)
    own, lines, loss = Own(model, tmp_path), read_jsonl(tmp_path / "whole/rollouts.jsonl"), 0
    for line in lines:
        inputs, ids = dict(own.inputs(rows[line["row"] - 1])), torch.tensor([line["completion_ids"]])
        assert inputs["input_ids"].tolist() == [line["prompt_ids"]]
        for name, added in {"input_ids": ids, "attention_mask": ids * 0 + 1, "mm_token_type_ids": ids * 0}.items():
            inputs[name] = torch.cat([inputs[name], added], 1)
        logits = own.model(**inputs).logits[0, -ids.shape[1] - 1 : -1]
        loss -= line["advantage"] * logits.log_softmax(1).gather(1, ids.T).sum()
    first, second = step_lines(tmp_path / "whole")
    norm = own.gradient_norm(loss / sum(len(line["completion_ids"]) for line in lines), tower=False)
    assert first["grad_norm"] == pytest.approx(norm, rel=1e-3) and norm > 0 and first["logprob_gap"] < 1e-4

    with pytest.raises(truetune.Interrupted, match="step 1"):
        truetune.train(
            output_dir=tmp_path / "run", callbacks=[lambda _: signal.raise_signal(signal.SIGTERM)], **settings
        )
    truetune.train(output_dir=tmp_path / "run", **settings)
    assert step_lines(tmp_path / "run")[1]["grad_norm"] == second["grad_norm"]


def test_a_text_model_refuses_an_image(tiny_llama):
    with pytest.raises(InputError, match="the model takes none"):
        Chat(tiny_llama).answer([{"role": "user", "content": [{"type": "image", "image": picture(0)}]}])
