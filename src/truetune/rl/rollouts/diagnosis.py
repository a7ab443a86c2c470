"""What a batch of rollouts shows that would stop learning. The first batch is read before the first update."""

from collections import Counter
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from truetune.notices import notice
from truetune.objectives.grpo import GRPO, has_zero_variance
from truetune.rl.rollouts.episodes import Episode, Group, episodes_of, rewards_of


def diagnose_first_batch(
    groups: Sequence[Group], grpo: GRPO, tokenizer: PreTrainedTokenizerBase, stop_token_ids: Sequence[int]
) -> None:
    """Give a notice for each thing in these rollouts that would stop learning."""
    episodes = episodes_of(groups)
    if all(has_zero_variance(rewards_of(group)) for group in groups):
        _say_no_spread(groups)
    cut = sum(not episode.finished for episode in episodes)
    if 2 * cut > len(episodes):
        notice(
            "completions_cut",
            f"{cut:,} of the first {len(episodes):,} completions are cut at max_completion_length "
            f"{grpo.max_completion_length:,}.",
            remedy="Raise `max_completion_length`, if answers need more.",
        )
    if cut == len(episodes):
        _say_never_stops(episodes, tokenizer, stop_token_ids)
    for name in episodes[0].rewards:
        if all(episode.rewards[name] is None for episode in episodes):
            text = f"The reward function {name} gave None for all of the first {len(episodes):,} completions."
            notice("reward_is_none", text)
    if episodes[0].tool_calls is not None:
        _diagnose_tools(episodes)
    if grpo.loss_type == "cispo" and grpo.upper_clip < 1:
        notice(
            "every_token_capped",
            f"cispo caps each ratio at epsilon_high, {grpo.upper_clip:g}, so every token is capped.",
            remedy="`epsilon_high=5` is usual.",
        )


def say_what_is_left_out(groups: Sequence[Group], grpo: GRPO) -> None:
    """Give a notice for the completions that are not trained.

    Each notice is given once in a run, so none holds a figure that changes.
    """
    episodes = episodes_of(groups)
    if any(has_zero_variance(rewards_of(group)) for group in groups):
        effect = "they have no gradient and get no training pass"
        if grpo.beta:
            effect = "only the KL term trains them"
        notice("equal_rewards", f"Some groups have equal rewards, so {effect}. zero_variance_groups is their share.")
    if any(episode.reward is None and not episode.failure for episode in episodes):
        notice("reward_is_none", "Some completions got None from every reward function, and so have no advantage.")
    if 2 * sum(not episode.finished for episode in episodes) > len(episodes):
        text = f"In some steps, most completions are cut at max_completion_length {grpo.max_completion_length:,}"
        if grpo.mask_truncated_completions:
            text += ", and left out of the loss"
        notice("completions_cut", f"{text}. truncated is their share.", settings=["max_completion_length"])


def _say_no_spread(groups: Sequence[Group]) -> None:
    text = f"The first {len(groups):,} groups have no spread in their rewards, so they teach nothing."
    rewards = {episode.reward for episode in episodes_of(groups)}
    if all(len({tuple(episode.sampled_ids) for episode in group}) == 1 for group in groups):
        remedy = "Each group's completions are the same: raise `temperature`, `top_p` or `top_k`."
    elif len(rewards) == 1:
        remedy = f"Every reward is {rewards.pop()}: check the function on rollouts.jsonl, or give partial credit."
    else:
        remedy = "The prompts may be too easy or too hard: raise `num_generations`, or set `max_resample_times`."
    notice("no_reward_spread", text, remedy=remedy)


def _say_never_stops(
    episodes: Sequence[Episode], tokenizer: PreTrainedTokenizerBase, stop_token_ids: Sequence[int]
) -> None:
    stops = " or ".join(tokenizer.convert_ids_to_tokens(list(stop_token_ids))) or "there is none"
    text = f"No completion reached a stop token ({stops})."
    others = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special} - {*stop_token_ids}
    written = Counter(token for episode in episodes for token in others.intersection(episode.sampled_ids))
    for token, count in written.most_common(1):
        if 2 * count > len(episodes):
            text += f" Most hold {tokenizer.decode([token])}, which is not one."
    text += " A base model, or one given another chat_template than its own, may never write one."
    notice("no_stop_token", text, settings=["chat_template"])


def _diagnose_tools(episodes: Sequence[Episode]) -> None:
    calls = sum(episode.tool_calls or 0 for episode in episodes)
    if not calls:
        text = f"None of the first {len(episodes):,} completions calls a tool."
        notice("no_tool_calls", text, remedy="Fine-tune on calls first.")
    elif calls == sum(episode.tool_failures for episode in episodes):
        notice("tool_calls_fail", f"All of the first {calls:,} tool calls failed. rollouts.jsonl has their errors.")
