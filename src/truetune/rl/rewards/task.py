"""A run's rewards and tools, with the prompts that they serve. All of it is checked before any weights load."""

from dataclasses import dataclass, field

from truetune.config import RunConfig
from truetune.data.prompt_sets import PromptSets, PromptTree
from truetune.errors import InputError
from truetune.notices import Notice, send
from truetune.objectives import objective_class
from truetune.objectives.grpo import GRPO
from truetune.rl.rewards.agent_programs import Agent, load_agent
from truetune.rl.rewards.functions import ModelReward, OpenModel, RewardFunction, load_reward_functions
from truetune.rl.rewards.judges.judge import Judge
from truetune.rl.rewards.judges.opening import JudgeSource, OpenJudge
from truetune.rl.rewards.judges.rubric import RubricReward
from truetune.rl.rewards.reference_check import check_built_in_rewards
from truetune.rl.rewards.row_rewards import RowReward
from truetune.rl.rewards.scoring import Rewards
from truetune.rl.rewards.tool_turns import ToolTurns
from truetune.rl.rewards.tools import Toolbox


@dataclass(frozen=True)
class TaskCode:
    """What the settings name. It is loaded before the rows are read, since prompts show the tools."""

    functions: list[RewardFunction]
    toolbox: Toolbox | None
    judge: Judge | None = field(default=None, kw_only=True)
    agent: Agent | None = field(default=None, kw_only=True)

    @classmethod
    def load(cls, config: RunConfig, open_model: OpenModel, open_judge: OpenJudge) -> "TaskCode":
        settings = config.rewards
        toolbox = None
        if settings.tools or settings.environment_factory:
            toolbox = Toolbox(settings)
        judges = JudgeSource(settings, open_judge)
        functions = load_reward_functions(settings, open_model, toolbox.reward_functions() if toolbox else [], judges)
        judges.say_if_unused()
        agent = load_agent(settings)
        if not functions and not agent:
            wanted = "reward_funcs"
            if settings.environment_factory:
                wanted += ", or an environment with a get_reward method"
            text = f"objective {config.objective.objective or GRPO.name} needs {wanted}: what scores an answer."
            raise InputError(text, settings=["reward_funcs"])
        return cls(functions, toolbox, judge=judges.judge, agent=agent)


@dataclass(frozen=True)
class Task:
    """What a run with rewards asks of the model, and how its answers are scored."""

    rewards: Rewards
    toolbox: Toolbox | None
    turns: ToolTurns | None  # with a toolbox
    sets: PromptSets
    held_out: list[PromptTree]  # what an evaluation answers
    findings: list[Notice]  # of the check of the built-in rewards
    judge: Judge | None = field(default=None, kw_only=True)
    agent: Agent | None = field(default=None, kw_only=True)

    @classmethod
    def of(
        cls, config: RunConfig, code: TaskCode, sets: PromptSets, held_out: list[PromptTree], context: int | None
    ) -> "Task":
        """Check the code against the rows that `sets` has read. `context` is the model's number of positions."""
        rows = [row for row, _ in sets.rows]
        rewards = Rewards(code.functions, rows, config.rewards.reward_timeout)
        rewards.check_arguments(environments=bool(config.rewards.environment_factory))
        for each in code.functions:
            if isinstance(each.function, RowReward):
                each.function.prepare(rows, sets.encoder)
        turns = None
        if code.toolbox:
            turns = ToolTurns(sets.encoder, code.toolbox.schemas, rows, context)
        findings = check_built_in_rewards(code.functions, rows)
        for finding in findings:
            send(finding)
        return cls(rewards, code.toolbox, turns, sets, held_out, findings, judge=code.judge, agent=code.agent)

    @property
    def digests(self) -> dict[str, str]:
        """The digests of the user's code and of reward models' weights, by name."""
        digests = {each.name: each.digest for each in self.rewards.functions if each.digest}
        digests |= {name: model.digest for name, model in self.models.items()}
        if self.judge and self.judge.model.digest:
            digests["judge_model"] = self.judge.model.digest
        if self.toolbox:
            digests |= self.toolbox.digests
        if self.agent:
            digests["the agent"] = self.agent.digest
        return digests

    @property
    def models(self) -> dict[str, ModelReward]:
        return {each.name: each.function for each in self.rewards.functions if isinstance(each.function, ModelReward)}

    @property
    def parameters(self) -> int:
        """Those of the reward models and of a local judge. Each rank holds them all."""
        of_judge = self.judge.model.parameters if self.judge else 0
        return of_judge + sum(model.parameters for model in self.models.values())

    @property
    def rubrics(self) -> list[RubricReward]:
        """The rewards that can also say which of two answers is better."""
        return [each.function for each in self.rewards.functions if isinstance(each.function, RubricReward)]

    def most_prompts(self, config: RunConfig) -> tuple[int, int]:
        """Return how many prompts are sampled at once, at most, and the longest's tokens."""
        longest = max(tree.size for _, tree in self.sets.rows if tree)
        if config.trains and objective_class(config.objective.objective).learns_from_rewards:
            batches = 1 + (config.value("max_staleness") or 0)
            return batches * (config.training.batch_size or len(self.held_out)), longest
        return len(self.held_out), longest

    def lines(self) -> list[tuple[str, str]]:
        """Return its part of a run's summary."""
        lines = []
        if self.agent:
            lines.append(("agent", f"{self.agent.name}, which gets each whole row and makes its own prompts"))
            lines.append(("its calls", "cannot be foreseen, so estimates of tokens and memory count one for a rollout"))
        if self.rewards.functions:
            lines.append(("rewards", ", ".join(each.label for each in self.rewards.functions)))
        if self.judge:
            lines.append(("judge", self.judge.model.title))
        if self.toolbox and self.toolbox.names:
            lines.append(("tools", ", ".join(self.toolbox.names)))
        return lines
