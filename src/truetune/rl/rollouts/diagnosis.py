"""What a batch of rollouts shows that would stop learning. The first batch is read before the first update."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from truetune import console
from truetune.objectives.grpo import GRPO, has_zero_variance
from truetune.rl.rollouts.episodes import Episode, Group


def diagnose(groups: Sequence[Group], grpo: GRPO, tokenizer: Any, stop_token_ids: Sequence[int]) -> list[str]:
    episodes = [episode for group in groups for episode in group]
    found = [*_no_spread(groups), *_cut(episodes, grpo, tokenizer, stop_token_ids)]
    for name in episodes[0].rewards:
        if all(episode.rewards[name] is None for episode in episodes):
            found.append(f"The reward function {name} gave None for all of the first {len(episodes):,} completions.")
    if any(episode.tool_calls is not None for episode in episodes):
        calls, failures = (sum(getattr(each, name) or 0 for each in episodes) for name in ("tool_calls", "failures"))
        if not calls:
            found.append(f"None of the first {len(episodes):,} completions calls a tool. Fine-tune on calls first.")
        elif failures == calls:
            found.append(f"All of the first {calls:,} tool calls failed. rollouts.jsonl has their errors.")
    if grpo.loss_type == "cispo" and grpo.upper_clip < 1:
        found.append(
            f"cispo caps each ratio at epsilon_high, {grpo.upper_clip:g}, so every token is capped. 5 is usual."
        )
    return found


def say_what_is_left_out(groups: Sequence[Group], grpo: GRPO) -> None:
    """Each notice is given once in a run, so none holds a figure that changes."""
    episodes = [episode for group in groups for episode in group]
    flat = [has_zero_variance([episode.reward for episode in group]) for group in groups]
    if any(flat):
        effect = "only the KL term trains them" if grpo.beta else "they have no gradient and get no training pass"
        console.notice(f"Some groups have equal rewards, so {effect}. zero_variance_groups is their share.")
    if any(episode.reward is None for episode in episodes):
        console.notice("Some completions got None from every reward function, and so have no advantage.")
    if 2 * sum(not episode.finished for episode in episodes) > len(episodes):
        console.notice(
            f"In some steps, most completions are cut at max_completion_length {grpo.max_completion_length:,}"
            f"{', and left out of the loss' if grpo.mask_truncated_completions else ''}. truncated is their share."
        )


def _no_spread(groups: Sequence[Group]) -> list[str]:
    if not all(has_zero_variance([episode.reward for episode in group]) for group in groups):
        return []
    rewards = {episode.reward for group in groups for episode in group}
    if all(len({tuple(episode.ids) for episode in group}) == 1 for group in groups):
        advice = "Each group's completions are the same: raise temperature, top_p or top_k."
    elif len(rewards) == 1:
        advice = f"Every reward is {next(iter(rewards))}: check the function on rollouts.jsonl, or give partial credit."
    else:
        advice = "The prompts may be too easy or too hard: raise num_generations, or set max_resample_times."
    return [f"The first {len(groups):,} groups have no spread in their rewards, so they teach nothing. {advice}"]


def _cut(episodes: Sequence[Episode], grpo: GRPO, tokenizer: Any, stop_token_ids: Sequence[int]) -> list[str]:
    cut = [episode for episode in episodes if not episode.finished]
    if 2 * len(cut) <= len(episodes):
        return []
    found = [
        f"{len(cut):,} of the first {len(episodes):,} completions are cut at max_completion_length "
        f"{grpo.max_completion_length:,}. Raise it, if answers need more."
    ]
    if len(cut) == len(episodes):
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        written = Counter(token for episode in cut for token in special.intersection(episode.sampled_ids))
        others = [
            token for token, count in written.most_common() if token not in stop_token_ids and 2 * count > len(cut)
        ]
        hint = f" Most hold {tokenizer.decode(others[:1])}, which is not one." if others else ""
        stops = " or ".join(tokenizer.convert_ids_to_tokens(list(stop_token_ids))) or "there is none"
        found.append(
            f"No completion reached a stop token ({stops}).{hint} "
            "A base model, or one given another chat_template than its own, may never write one."
        )
    return found
