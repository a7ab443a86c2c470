"""A few answers that the model writes during a run and at its end, for the terminal and the report."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from truetune import console
from truetune.core.prompting import PromptTokens
from truetune.data.images.placing import with_captions
from truetune.data.row_encoder import RowEncoder
from truetune.inference.sampling import Prompt
from truetune.inference.text import completion_text
from truetune.notices import notice
from truetune.runs.folder import SAMPLES, RunFolder
from truetune.runs.setup import RunSetup
from truetune.training.trainer import Trainer

_LONGEST_PROMPT = 4096  # of those from the data. A longer one's cache may need more memory than training did.
_FEWEST_TOKENS = 8
_TRAINING_SECONDS_A_TOKEN = 3


def record_samples(setup: RunSetup, trainer: Trainer, folder: RunFolder, step: int) -> None:
    """Continue the user's prompts, or else a few from the data, and add the answers to the run's folder.

    Every rank calls this.
    """
    evaluation = setup.config.evaluation
    asked = encode_prompts(RowEncoder.of(setup.config, setup.spec.prompting), evaluation.sample_prompts)
    reason = trainer.sampler.why_not()
    if reason:
        if asked:
            notice("settings_unused", f"sample_prompts is ignored. {reason.text}", settings=["sample_prompts"])
        return
    if asked:
        prompts = asked
        length = evaluation.sample_max_new_tokens
    elif trainer.engine.lockstep:
        return  # each token gathers all the weights, and an error would end the run before its result is saved
    else:
        prompts, length = trainer.world.broadcast(_from_the_data(setup, folder))
    samples = write_samples(trainer, prompts, length)
    if not trainer.world.is_main:
        return
    for sample in samples:
        folder.append(SAMPLES, {"step": step} | sample)
        if asked:
            console.say(f"sample at step {step:,}: {sample['prompt']}{sample['answer']}")


def encode_prompts(encoder: RowEncoder, prompts: Sequence[str]) -> list[PromptTokens]:
    """Return the tokens of each prompt.

    Each prompt is a user's turn, as training shows one. For a model that is no chat model, it starts a document.
    """
    if not encoder.tokenizer.chat_template:
        return [encoder.text_prompt(prompt) for prompt in prompts]
    return [encoder.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]


def write_samples(trainer: Trainer, prompts: list[PromptTokens], length: int) -> list[dict[str, str]]:
    """Return each prompt with its greedy answer of up to `length` tokens, or nothing if sampling fails."""
    if not prompts:
        return []
    tokenizer = trainer.tokenizer
    fitted = [_fitted(prompt, length, trainer.setup.spec.position_limit) for prompt in prompts]
    completions = trainer.sampler.answers_to_show(fitted, length, "No sample answers were written")
    if not completions:
        return []
    return [
        {"prompt": _shown(prompt, tokenizer), "answer": completion_text(tokenizer, prompt.ids, completion.text_ids)}
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def _from_the_data(setup: RunSetup, folder: RunFolder) -> tuple[list[PromptTokens], int]:
    """Return prompts, and the length of their answers. Generating is slow, so a short run gets a short sample."""
    evaluation = setup.config.evaluation
    length = evaluation.sample_max_new_tokens
    seconds = sum(line.get("seconds", 0) for line in folder.metrics())
    tokens = max(_FEWEST_TOKENS, int(seconds / _TRAINING_SECONDS_A_TOKEN))
    if evaluation.changed("sample_max_new_tokens"):
        tokens = max(tokens, length)
    short = [prompt for prompt in setup.data.sample_prompts if len(prompt.ids) <= _LONGEST_PROMPT]
    return short[: max(tokens // length, 1)], min(length, tokens)


def _shown(prompt: PromptTokens, tokenizer: PreTrainedTokenizerBase) -> str:
    return str(tokenizer.decode(with_captions(prompt.path(), tokenizer).tokens.tolist()))


def _fitted(prompt: PromptTokens, max_new_tokens: int, context: int | None) -> Prompt:
    """Keep only the end of a prompt that leaves too little room to answer."""
    if not context or prompt.images:
        return Prompt(prompt.ids, images=prompt.images)
    for_the_answer = min(max_new_tokens, max(1, context // 2))
    room = max(1, context - for_the_answer)
    if len(prompt.ids) > room:
        notice(
            "sample_prompt_cut", f"To leave room for a sample answer, the model sees a prompt's last {room:,} tokens."
        )
    return Prompt(prompt.ids[-room:])
