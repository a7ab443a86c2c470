"""A few answers that the model writes during a run and at its end, for the terminal and the report."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune import console
from truetune.core.prompting import PromptTokens
from truetune.data.images.placing import with_captions
from truetune.data.row_encoder import RowEncoder
from truetune.errors import first_line
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Prompt, Sampling
from truetune.inference.text import completion_text
from truetune.model.stop_tokens import model_stop_token_ids
from truetune.model.vision import Vision
from truetune.notices import notice
from truetune.runs.folder import SAMPLES, RunFolder
from truetune.runs.setup import RunSetup
from truetune.training.trainer import Trainer

_LONGEST_PROMPT = 4096  # of those from the data. A longer one's cache may need more memory than training did.
_FEWEST_TOKENS = 8
_TRAINING_SECONDS_A_TOKEN = 3
# Fewer tokens are written sooner by the model's own cache than the fast decoder is checked.
_REPAYING_TOKENS_ON_CPU = 16
_REPAYING_TOKENS_ON_GPU = 64  # it captures graphs first


def record_samples(setup: RunSetup, trainer: Trainer, folder: RunFolder, step: int) -> None:
    """Continue the user's prompts, or else a few from the data, and add the answers to the run's folder."""
    evaluation = setup.config.evaluation
    asked = encode_prompts(RowEncoder.of(setup.config, setup.spec.prompting), evaluation.sample_prompts)
    reason = _why_no_samples(trainer)
    if reason and asked:
        notice("settings_unused", f"sample_prompts is ignored: {reason}", settings=["sample_prompts"])
    if reason or not trainer.world.is_main:
        return
    if asked:
        prompts = asked
        length = evaluation.sample_max_new_tokens
    else:
        prompts, length = _from_the_data(setup, folder)
    if not prompts:
        return
    for sample in _answers(setup, trainer, prompts, length):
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


def write_samples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[PromptTokens],
    max_new_tokens: int,
    stop_token_ids: Sequence[int],
    vision: Vision | None = None,
    fast: bool = True,
) -> list[dict[str, str]]:
    """Return greedy answers. The model's modes and the random state are left as they were."""
    stops = model_stop_token_ids(model, tokenizer, stop_token_ids)
    if model.device.type == "cpu":
        repaying_tokens = _REPAYING_TOKENS_ON_CPU
    else:
        repaying_tokens = _REPAYING_TOKENS_ON_GPU
    repays_its_check = len(prompts) * max_new_tokens >= repaying_tokens
    sampler = Sampler(model, stops, fast=fast and repays_its_check, vision=vision)
    fitted = [_fitted(prompt, max_new_tokens, sampler.context_length) for prompt in prompts]
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        groups = sampler.sample(fitted, Sampling(max_new_tokens))
    finally:
        for module, training in modes.items():
            module.training = training
    return [
        {"prompt": _shown(prompt, tokenizer), "answer": completion_text(tokenizer, prompt.ids, completion.text_ids)}
        for prompt, (completion,) in zip(prompts, groups, strict=True)
    ]


def _why_no_samples(trainer: Trainer) -> str | None:
    if not trainer.engine.scorer.head.predicts_tokens:
        return "a reward model writes no text."
    if trainer.engine.scorer.sharded:
        return "no rank holds the whole model. Use truetune chat."
    return None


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


def _answers(setup: RunSetup, trainer: Trainer, prompts: list[PromptTokens], length: int) -> list[dict[str, str]]:
    """A failure is only a notice: the last samples come before the save, and are not worth the training."""
    scorer = trainer.engine.scorer
    stops = setup.data.stop_token_ids
    fast = setup.config.layout.fast_paths
    try:
        with scorer.plain_model() as model:
            return write_samples(model, setup.tokenizer, prompts, length, stops, scorer.plan.vision, fast)
    except (RuntimeError, MemoryError) as error:
        notice("no_samples", f"No sample answers were written: {first_line(error)}")
        return []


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
