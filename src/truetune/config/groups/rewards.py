"""Settings for rewards, and for the rollouts that they score."""

from dataclasses import dataclass

from truetune.config.code import BUILT_IN_REWARDS, Code
from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeInt, PositiveFloat, PositiveInt, setting


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Part):
    """Rewards and tools"""

    reward_funcs: tuple[Code, ...] = setting(
        (),
        "What scores an answer: `FILE.py:NAME`, `MODULE:NAME`, `judge:RUBRIC_FILE`, an OpenAI grader's `.json`, or the "
        "built-in "
        f"{', '.join(f'`{name}`' for name in BUILT_IN_REWARDS)}.",
    )
    reward_weights: tuple[float, ...] = setting((), "The weight of each of `reward_funcs`.", shown="1 each")
    reward_timeout: PositiveFloat = setting(600.0, "Seconds that a reward function has for a batch.", free=True)
    judge_model: str | None = setting(None, "The judge: a model to load, or its name at `judge_base_url`.")
    judge_base_url: str | None = setting(
        None, "The judge's OpenAI-compatible endpoint. A key goes in `JUDGE_API_KEY`.", free=True
    )
    tools: tuple[Code, ...] = setting((), "Functions that the model can call, as `FILE.py:NAME` or `MODULE:NAME`.")
    environment_factory: tuple[Code, ...] = setting(
        (),
        "Makes an object for each rollout, whose public methods are tools, or is a dict of such factories.",
    )
    max_tool_calling_iterations: NonNegativeInt | None = setting(
        None, "Rounds of tool calls in a rollout.", shown="no limit"
    )
    tool_timeout: PositiveFloat = setting(60.0, "Seconds that a tool call has.", free=True)
    vllm_server_base_url: str | None = setting(None, "Sample from the vLLM server at this address.", free=True)
    vllm_server_timeout: PositiveFloat = setting(1800.0, "Seconds that the server has for a request.", free=True)
    rollouts_log_mb: PositiveInt = setting(100, "Size of rollouts.jsonl, in MB, beyond which old steps go.", free=True)

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_funcs or self.environment_factory)


CODE_SETTINGS = ("reward_funcs", "tools", "environment_factory")
