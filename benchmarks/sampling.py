"""The sampler beside transformers' `generate`, in tokens a second, on a CPU or a GPU.

python -m benchmarks.sampling --model HuggingFaceTB/SmolLM2-135M-Instruct --set lora_r=16
python -m benchmarks.sampling --model meta-llama/Llama-3.2-1B --prompts 16 --set precision=bf16

Both get the same weights and the same random prompts. In `full`, every completion runs to its limit. In `ragged`, their
lengths are spread evenly up to it, as when they stop: `generate` computes all rows until the longest ends, and only
the wanted tokens count. Reading the prompts is timed too. The best of `--repeats` is reported, after a short warm-up.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import truetune
from benchmarks import records
from benchmarks.options import add_assignments
from truetune import console
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Key, Prompt, Sampling


def ours(sampler: Sampler, prompts: list[list[int]], lengths: list[list[int]]) -> int:
    queue, sampling, rollouts = sampler.queue(), Sampling(max(map(max, lengths)), 1.0), {}
    for row, (ids, wanted) in enumerate(zip(prompts, lengths, strict=True)):
        rollouts |= dict(zip(queue.add(Prompt(ids, len(wanted), Key(0, 0, row)), sampling), wanted, strict=True))
    while queue:
        for rollout in queue.step():
            if len(rollout.completion.ids) == rollouts[rollout]:
                queue.cancel(rollout)
    return sum(len(rollout.completion.ids) for rollout in rollouts)


def theirs(model: Any, prompts: list[list[int]], lengths: list[list[int]]) -> int:
    longest, ids = max(map(max, lengths)), torch.tensor(prompts, device=model.device)
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    options |= {"num_return_sequences": len(lengths[0]), "max_new_tokens": longest, "use_cache": True}
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), eos_token_id=None, pad_token_id=0, **options
    ).cpu()
    return sum(min(length, output.shape[1] - ids.shape[1]) for group in lengths for length in group)


def tokens_a_second(run: Callable[[], int], repeats: int) -> float:
    speeds = []
    for _ in range(repeats):
        start = time.perf_counter()
        speeds.append(run() / (time.perf_counter() - start))
    return max(speeds)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    settings = dict(options.set)
    rng, limit, group = random.Random(0), options.max_completion_length, range(options.num_generations)
    shapes = {
        "full": [[limit for _ in group] for _ in range(options.prompts)],
        "ragged": [[rng.randint(1, limit) for _ in group] for _ in range(options.prompts)],
    }
    result: dict[str, Any] = {}
    for name in ("truetune", "generate"):
        trainer = truetune.Trainer(
            model=options.model, **settings | ({"fast_paths": False} if name == "generate" else {})
        )
        scorer = trainer.engine.scorer
        rng = random.Random(0)
        tokens = range(10, min(len(trainer.tokenizer), 10_000))
        prompts = [rng.choices(tokens, k=options.prompt_length) for _ in range(options.prompts)]
        with scorer.plain_model(), torch.no_grad(), console.quiet_libraries():
            run = partial(theirs, scorer.base, prompts)
            if name == "truetune":
                sampler = Sampler(scorer.base, (), settings.get("max_num_seqs"))
                run = partial(ours, sampler, prompts)
                result |= {"device": trainer.world.describe(), "decoder": sampler.choice.name}
                del sampler
            run([[2 for _ in group] for _ in prompts])
            result[name] = {key: tokens_a_second(partial(run, shapes[key]), options.repeats) for key in shapes}
        del trainer, scorer, run
    return result


def main(arguments: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    sizes = {"prompts": 8, "num_generations": 8, "prompt_length": 96, "max_completion_length": 128, "repeats": 2}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    add_assignments(parser, "--set", "settings of the model, such as lora_r, precision or device")
    parser.add_argument("--record", action="store_true", help="add the result to results/sampling.jsonl")
    options = parser.parse_args(arguments)
    result = measure(options)
    print(f"{result['device']}, on {result['decoder']}\n\n| lengths | truetune | generate | ratio |\n|---|---|---|---|")
    for shape, speed in result["truetune"].items():
        print(
            f"| {shape} | {speed:,.0f} | {result['generate'][shape]:,.0f} | {speed / result['generate'][shape]:.1f} |"
        )
    if options.record:
        records.append(records.FOLDER / "sampling.jsonl", {"options": vars(options)} | result)
    return result


if __name__ == "__main__":
    main()
