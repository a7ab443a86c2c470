"""`judge:RUBRIC_FILE`: a judge scores an answer by a rubric, or says which of two is better."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial

from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.images import MARK
from truetune.data.schemas.rows import Chat, Document
from truetune.errors import InputError
from truetune.notices import notice
from truetune.rl.rewards.final_answer import without_reasoning
from truetune.rl.rewards.judges.judge import Judge, Question
from truetune.rl.rewards.judges.quoting import IS_DATA, fenced
from truetune.rl.rewards.judges.replies import read_label, read_score, reply_schema
from truetune.rl.rewards.row_rewards import LogMetric, RowReward, Sample, read_reward_file

_ROLE = "You judge answers by this rubric.\n\n{rubric}"
_SCORE_IT = (
    "Score the answer on the rubric's scale, or from 0 to 1 if it gives none. Higher is better. Reply in JSON, with "
    'brief reasoning first: {"reasoning": TEXT, "score": NUMBER}'
)
_CHOOSE = (
    "Say which answer meets the rubric better. Their order means nothing. Reply in JSON, with brief reasoning first: "
    '{"reasoning": TEXT, "winner": "A" or "B" or "tie"}'
)
_SHARE_OF_B = {"A": 0.0, "B": 1.0, "tie": 0.5}
_SCORE = reply_schema(reasoning={"type": "string"}, score={"type": "number"})
_WINNER = reply_schema(reasoning={"type": "string"}, winner={"type": "string", "enum": list(_SHARE_OF_B)})


class RubricReward(RowReward):
    """Gives each answer the judge's score. The judge sees the conversation, any reference, and no reasoning."""

    def __init__(self, path: str, judge: Judge) -> None:
        self.name = "judge"
        self.judge = judge
        self._rubric = read_reward_file(path).strip()
        self.digest = hashlib.sha256(self._rubric.encode()).hexdigest()

    def prepare(self, rows: Sequence[PromptRow], encoder: RowEncoder) -> None:
        for row in rows:
            if not isinstance(row.question, Chat | Document):
                raise InputError(f"{row.origin}: its prompt is token ids, which a judge cannot read.")
        if any(row.images for row in rows):
            notice("reward_ignores_images", "The judge reads the text of a chat, and does not see its images.")

    def __call__(self, samples: list[Sample], log_metric: LogMetric) -> list[float | None]:
        questions = []
        for sample in samples:
            texts = _context(conversation_of(sample.row), sample.row.reference) | {"answer": _answer(sample)}
            questions.append(self._question(texts, _SCORE_IT, _SCORE))
        scores = self.judge.ask(questions, read_score)
        for score in scores:
            log_metric(f"{self.name}_unread", score is None)
        return scores

    def prefer(
        self,
        prompts: Sequence[str],
        baseline: Sequence[str],
        candidate: Sequence[str],
        references: Sequence[str | None] | None = None,
    ) -> list[float | None]:
        """Judge pairs of answers in both orders, so that a liking for the first place cancels.

        Args:
            prompts: What was asked.
            baseline: One model's answer to each prompt.
            candidate: The other's.
            references: Each row's own answer, where it has one.

        Returns:
            For each pair, the candidate's share of the two judgements: 1 if it wins both, and 0.5 for a tie or a
            split. None where either cannot be read.

        Examples:
            >>> rubric.prefer(["What is 2 + 2?"], ["Five."], ["Four."])
            [1.0]
        """
        shares: list[float | None] = [0.5] * len(prompts)
        judged = []
        questions = []
        for place, prompt in enumerate(prompts):
            old = without_reasoning(baseline[place])
            new = without_reasoning(candidate[place])
            if old == new:
                continue
            judged.append(place)
            context = _context(prompt, references[place] if references else None)
            questions.append(self._question(context | {"answer-A": old, "answer-B": new}, _CHOOSE, _WINNER))
            questions.append(self._question(context | {"answer-A": new, "answer-B": old}, _CHOOSE, _WINNER))
        winners = self.judge.ask(questions, partial(read_label, labels=list(_SHARE_OF_B)))
        for place, as_second, as_first in zip(judged, winners[::2], winners[1::2], strict=True):
            if as_second is None or as_first is None:
                shares[place] = None
            else:
                shares[place] = (_SHARE_OF_B[as_second] + 1 - _SHARE_OF_B[as_first]) / 2
        return shares

    def _question(self, texts: Mapping[str, str], task: str, schema: Mapping[str, object]) -> Question:
        material, code = fenced(texts)
        system = {"role": "system", "content": _ROLE.format(rubric=self._rubric)}
        user = {"role": "user", "content": f"{material}\n\n{IS_DATA.format(code=code)} {task}"}
        return Question([system, user], schema)


def _context(conversation: str, reference: str | None) -> dict[str, str]:
    if reference is None:
        return {"conversation": conversation}
    return {"conversation": conversation, "reference": reference}


def conversation_of(row: PromptRow) -> str:
    """Return a row's prompt as a judge reads it."""
    if not isinstance(row.question, Chat):
        return str(row.prompt)
    lines = []
    for message in row.question.messages:
        text = _with_calls(message["content"].replace(MARK, "<image>"), message.get("tool_calls", ()))
        lines.append(f"{message['role']}: {text}")
    return "\n\n".join(lines)


def _answer(sample: Sample) -> str:
    return _with_calls(without_reasoning(sample.last_turn), sample.tool_calls)


def _with_calls(text: str, calls: Sequence[Mapping[str, object]]) -> str:
    written = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in calls]
    return "\n".join([text, *written]).strip()
