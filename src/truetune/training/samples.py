"""A few answers that the model writes during a run and at its end, for the terminal and the report."""

from truetune import console
from truetune.core.prompting import PromptTokens
from truetune.data.row_encoder import RowEncoder
from truetune.errors import first_line
from truetune.inference.samples import encode_prompts, write_samples
from truetune.notices import notice
from truetune.runs.folder import SAMPLES, RunFolder
from truetune.runs.setup import RunSetup
from truetune.training.trainer import Trainer

_LONGEST_PROMPT = 4096  # of those from the data. A longer one's cache may need more memory than training did.
_FEWEST_TOKENS = 8
_TRAINING_SECONDS_A_TOKEN = 3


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
