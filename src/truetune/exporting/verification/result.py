"""What `verify` found."""

from dataclasses import asdict, dataclass
from typing import Literal

from truetune.notices import Notice, current_wording

Outcome = Literal["same", "differs", "not checked"]

PROMPT = "prompt"
SYSTEM_PROMPT = "system prompt"
STOP_TOKEN = "stop token"
TOOL_CALLS = "tool calls"
REASONING = "reasoning"
ANSWERS = "answers"


@dataclass(frozen=True)
class Check:
    """One comparison of the endpoint with the run.

    Attributes:
        name: "prompt", "system prompt", "stop token", "tool calls", "reasoning" or "answers".
        outcome: "same", "differs" or "not checked".
        text: What was found, or why nothing could be.
        remedy: What to do about a difference.
        code: A stable name for the kind of difference, such as "doubled_bos".
    """

    name: str
    outcome: Outcome
    text: str
    remedy: str = ""
    code: str = ""

    @classmethod
    def differing(cls, name: str, code: str, text: str, remedy: str) -> "Check":
        """Make the record of a difference. The remedy's options are worded for the front end that asks."""
        return cls(name, "differs", text, Notice(code, "", remedy=remedy).worded(current_wording()).strip(), code)


@dataclass(frozen=True)
class Verification:
    """Whether an endpoint behaves as a run. It is true if nothing differs.

    Attributes:
        endpoint: The engine, its address and the model that was asked for, in words.
        prompts: What it was sent, in words.
        checks: In the order in which they were made. They end at the first difference.
    """

    endpoint: str
    prompts: str
    checks: tuple[Check, ...]

    @property
    def difference(self) -> Check | None:
        """The first thing that differs, if anything does."""
        return next((check for check in self.checks if check.outcome == "differs"), None)

    @property
    def passed(self) -> bool:
        return self.difference is None

    def __bool__(self) -> bool:
        return self.passed

    def lines(self) -> list[tuple[str, str]]:
        """Return the table that the command prints, as labels and values."""
        rows = [("endpoint", self.endpoint), ("sent", self.prompts)]
        for check in self.checks:
            rows.append((check.name, "DIFFERS" if check is self.difference else f"{check.outcome}: {check.text}"))
        return rows

    def summary(self) -> str:
        """Say whether it passed, and if not, what differs and what to do."""
        if self.difference is None:
            return "The endpoint behaves as the run in all that was checked."
        return f"The endpoint does not behave as the run. {self.difference.text}\n{self.difference.remedy}"

    def to_json(self) -> dict[str, object]:
        return {"passed": self.passed, **asdict(self)}
