"""The judge that the settings name. None is a default."""

from collections.abc import Callable

from truetune.config import RewardSettings
from truetune.errors import InputError
from truetune.notices import notice
from truetune.rl.rewards.judges.judge import Judge, JudgeModel
from truetune.rl.rewards.judges.remote import RemoteJudge

OpenJudge = Callable[[str], JudgeModel]


class JudgeSource:
    """Opens a run's one judge for the first reward that needs it. `open_local` opens a model by its name."""

    def __init__(self, settings: RewardSettings, open_local: OpenJudge | None) -> None:
        self.settings = settings
        self.judge: Judge | None = None  # once a reward has asked for it
        self._open_local = open_local

    def judge_for(self, reward: str) -> Judge:
        """Return the judge, or say that the reward of this name needs one."""
        if not self.settings.judge_model and not self.settings.judge_base_url:
            raise InputError(
                f"The reward {reward} needs a model to judge, and none is assumed.",
                remedy="Set `judge_model` to a local model, or `judge_base_url` to an OpenAI-compatible endpoint.",
            )
        self.judge = self.judge or self._open()
        return self.judge

    def say_if_unused(self) -> None:
        unused = self.settings.changed("judge_model", "judge_base_url")
        if unused and self.judge is None:
            text = f"No reward asks a judge, so these have no effect: {', '.join(unused)}."
            notice("settings_unused", text, settings=unused, remedy="Add `reward_funcs=judge:RUBRIC_FILE`.")

    def _open(self) -> Judge:
        if self.settings.judge_base_url:
            return Judge(RemoteJudge(self.settings))
        assert self._open_local
        try:
            return Judge(self._open_local(str(self.settings.judge_model)))
        except InputError as error:
            raise InputError(
                f"judge_model: {error.notice.text}", remedy="For a model behind an endpoint, set `judge_base_url` too."
            ) from None
