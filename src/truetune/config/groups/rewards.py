"""Settings for rewards, and for the rollouts that they score."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Le

from truetune.config.code import BUILT_IN_REWARDS, Code
from truetune.config.groups.part import Part
from truetune.core.fields import NonNegativeInt, PositiveFloat, PositiveInt, setting


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Part):
    """Rewards, tools and agents"""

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
    max_running_tools: PositiveInt | None = setting(
        None,
        "Sync tools that each worker runs at once. Above 1, they run in threads, and so must be thread-safe.",
        shown="1; no limit with `max_staleness`",
        free=True,
    )
    agent: tuple[Code, ...] = setting(
        (),
        "A function that does a row's task through OpenAI's API, as `FILE.py:NAME` or `MODULE:NAME`. It gets those of "
        "`row`, `base_url`, `api_key` and `model` that it takes, and returns a reward, or a string to score.",
    )
    agent_command: str | None = setting(
        None,
        "The same as a program: the row is JSON on stdin, OPENAI_BASE_URL and OPENAI_API_KEY are set, and the result "
        "is JSON on stdout's last line.",
    )
    agent_timeout: PositiveFloat = setting(
        600.0, "Seconds that an agent has for a rollout, besides its waits for the model.", free=True
    )
    max_agent_calls: PositiveInt = setting(200, "Completions that an agent may ask for in a rollout.", free=True)
    max_agent_failures: Annotated[float, Ge(0), Le(1)] = setting(
        0.5, "The share of a batch's rollouts whose agent may fail before the run ends.", free=True
    )
    max_running_agents: PositiveInt | None = setting(
        None, "Agents that each worker runs at once.", shown="256 on a GPU, else 64", free=True
    )
    vllm_server_base_url: tuple[str, ...] = setting((), "Sample from the vLLM servers at these addresses.", free=True)
    vllm_server_timeout: PositiveFloat = setting(1800.0, "Seconds that the server has for a request.", free=True)
    rollouts_log_mb: PositiveInt = setting(100, "Size of rollouts.jsonl, in MB, beyond which old steps go.", free=True)

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_funcs or self.environment_factory or self.has_agent)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)


CODE_SETTINGS = ("reward_funcs", "tools", "environment_factory", "agent")
AGENT_OPTIONS = ("agent_timeout", "max_agent_calls", "max_agent_failures", "max_running_agents")
