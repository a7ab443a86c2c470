"""A tiny model whose answers end at many lengths, rewards that it can earn, and TRL on recorded rollouts."""

from concurrent.futures import Future
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import GenerationConfig

from tests.helpers.oracle import ONE_SGD_STEP
from tests.helpers.tiny import make_tokenizer, read_jsonl, save_model, sft_rows
from truetune.inference.sampling import Completion
from truetune.rl.rollouts.backends import OwnSampler

STOPS = [2, *range(200, 230)]  # a random model writes one of these every dozen tokens
PROMPTS = [{"prompt": row["prompt"], "modulus": 2 + at % 3} for at, row in enumerate(sft_rows(12))]
SMALL = ONE_SGD_STEP | {"batch_size": 3, "num_generations": 4, "max_completion_length": 12, "device": "cpu"}


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("policy"))
    GenerationConfig(eos_token_id=STOPS).save_pretrained(folder)
    return folder


def divisible(completion_ids, modulus, **_):
    return [sum(token % by == 0 for token in ids) / len(ids) for ids, by in zip(completion_ids, modulus, strict=True)]


async def patchy(completion_ids, modulus, **_):
    """Scores some rows only."""
    return [None if by == 3 else float(ids[0] % 2) for ids, by in zip(completion_ids, modulus, strict=True)]


def rollouts(run):
    return read_jsonl(Path(run) / "rollouts.jsonl")


def sequence(line):
    trained = [0] * len(line["prompt_ids"]) + line.get("trained", [1] * len(line["completion_ids"]))
    return {"input_ids": line["prompt_ids"] + line["completion_ids"], "trained": trained}


def weights(run):
    return load_file(next(Path(run).glob("*model.safetensors")))


def train_with_trl(model, run, output_dir, **settings):
    """GRPOTrainer, from the same start, on the completions that `run` sampled. It computes all the rest itself."""
    import trl
    from datasets import Dataset

    def replay(prompts, trainer):
        lines = [line for line in rollouts(run) if line["step"] == trainer.state.global_step + 1]
        assert [line["prompt"] for line in lines] == prompts
        return {name: [line[name] for line in lines] for name in ("prompt_ids", "completion_ids")} | {"logprobs": None}

    settings, tokenizer = SMALL | settings, make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    functions, size = settings.pop("reward_funcs"), settings.pop("batch_size") * settings["num_generations"]
    ours = ("precision", "shuffle", "sample_max_new_tokens", "device", "micro_batch_tokens")
    config = trl.GRPOConfig(
        output_dir=str(output_dir),
        **{name: value for name, value in settings.items() if name not in ours},
        **{"per_device_train_batch_size": size, "shuffle_dataset": False, "use_cpu": True, "bf16": False},
        **{"gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        model, functions, config, Dataset.from_list(PROMPTS), processing_class=tokenizer, rollout_func=replay
    )
    trainer.train()
    return trainer.model, [line for line in trainer.state.log_history if "loss" in line]


def scripted(monkeypatch, write):
    """In the sampler's place, `write(prompt ids, index)` gives each completion's ids."""

    def completion(prompt, index):
        ids = write(list(prompt.ids), index)[: prompt.max_completion_length]
        return Completion(ids, [0.0] * len(ids), finished=ids[-1] == 2)

    def submit(self, prompt, sampling, on_token=None):
        future = Future()
        future.set_result([completion(prompt, prompt.first_index + at) for at in range(prompt.count)])
        return future

    monkeypatch.setattr(OwnSampler, "submit", submit)
