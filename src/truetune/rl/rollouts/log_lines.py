"""A rollout as its line in rollouts.jsonl."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from truetune.core.tree import shared_length
from truetune.rl.rollouts.episodes import Context, Episode


def log_line(step: int, episode: Episode, advantage: float, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """Return the line of a rollout that was sampled for this step."""
    line: dict[str, object] = {
        "step": step,
        "row": episode.row,
        "prompt": episode.prompt,
        "prompt_ids": episode.prompt_ids,
        "completion_ids": episode.ids,
        "completion": episode.text,
        "finished": episode.finished,
        "rewards": episode.rewards,
        "reward": episode.reward,
        "advantage": advantage,
    }
    if episode.tool_calls is not None or episode.by_agent:
        line["trained"] = [int(mark) for mark in episode.trained]
    if episode.by_agent:
        line["calls"] = _calls(episode, tokenizer)
    if episode.failure:
        line["failure"] = episode.failure
    if episode.extra:
        line["extra"] = episode.extra
    return line


def _calls(episode: Episode, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, object]]:
    """A call's `prompt` is the text after its first `shared` tokens, which an earlier call has shown already."""
    arrays = {context: np.array(context.ids) for context in episode.contexts}
    shown: dict[Context, np.ndarray] = {}
    calls: list[dict[str, object]] = []
    for call in episode.calls:
        prompt = arrays[call.context][: call.start]
        shared = max((shared_length(prompt, earlier) for earlier in shown.values()), default=0)
        shown[call.context] = arrays[call.context][: call.end]
        completion = call.completion
        calls.append(
            {
                "prompt_ids": call.prompt_ids,
                "completion_ids": completion.ids,
                "log_probs": completion.log_probs,
                "forced": completion.forced,
                "shared": shared,
                "prompt": tokenizer.decode(call.prompt_ids[shared:]),
                "completion": tokenizer.decode(completion.ids),
            }
        )
    return calls
