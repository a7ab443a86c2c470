"""The comparisons of an endpoint with a run, in the order in which one fault hides the next."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from truetune import console
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import Message
from truetune.data.wording import quoted
from truetune.endpoint import EndpointError, Json
from truetune.exporting.merge import open_unmerged, quantized_by_run
from truetune.exporting.verification import result
from truetune.exporting.verification.answers import Answer, read_answer
from truetune.exporting.verification.prompts import REORDERED, Difference, prompt_difference
from truetune.exporting.verification.questions import Question, Questions
from truetune.exporting.verification.remedies import remedy_for
from truetune.exporting.verification.result import Check
from truetune.exporting.verification.scores import SIXTEEN_BITS, Choices, Distances, compare_scores
from truetune.exporting.verification.served import OLLAMA, Reply, ServedModel
from truetune.inference.reasoning import prompt_end
from truetune.inference.text import completion_text
from truetune.inference.tool_calls import ResponseParser
from truetune.model.spec import ModelSpec

_REFUSALS = (400, 422, 500, 501)
_SHORTER = (16, 8, 4, 2, 1)  # tokens
_FORCED = 100  # the largest bias that OpenAI's API allows
_NOT_THE_LIKELIEST = 0.02  # nats
_WIDE_MARGIN = 0.3  # of the run's change
_NEXT_TO_NOTHING = 0.15  # of the run's change


class Checks:
    """Compares one served model with one run.

    Args:
        spec: The run's model.
        encoder: Its row encoder.
        served: The endpoint's model.
        questions: What to send.
        max_new_tokens: The longest answer to ask for.
        bits: How finely the endpoint's weights are rounded.
    """

    def __init__(
        self,
        spec: ModelSpec,
        encoder: RowEncoder,
        served: ServedModel,
        questions: Questions,
        max_new_tokens: int,
        bits: float,
    ) -> None:
        self._spec = spec
        self._encoder = encoder
        self._served = served
        self._questions = questions
        self._max_new_tokens = max_new_tokens
        self._bits = bits
        self._stops = encoder.stop_token_ids
        self._tool_answers: list[Answer] = []

    def until_one_differs(self) -> Iterator[Check]:
        """Yield each check, up to the first difference."""
        steps = {
            result.PROMPT: self._prompt,
            result.SYSTEM_PROMPT: self._system_prompt,
            result.STOP_TOKEN: self._stop_token,
            result.TOOL_CALLS: self._tool_calls,
            result.REASONING: self._reasoning,
            result.ANSWERS: self._scores,
        }
        for name, step in steps.items():
            try:
                check = step()
            except EndpointError as error:
                if error.status not in _REFUSALS:
                    raise
                code = "request_refused"
                if name == result.TOOL_CALLS:
                    code = "tools_differ"
                check = self._differs(name, code, f"It refuses a request that the run takes: {error.said:.300}")
            yield check
            if check.outcome == "differs":
                return

    def _differs(self, name: str, code: str, text: str) -> Check:
        return Check.differing(name, code, text, remedy_for(code, self._served.engine))

    # What the model is shown

    def _prompt(self) -> Check:
        """The system prompt is sent here, so that a lost one is not taken for another template."""
        told = "tokens"
        for question in self._questions.plain:
            seen = self._served.prompt(question.body())
            difference = prompt_difference(self._spec.tokenizer, question.ids, seen)
            if difference:
                if difference.code == REORDERED:
                    code = "other_template"
                else:
                    code = difference.code
                return self._differs(result.PROMPT, code, f"{difference.text} This is {question.origin}.")
            if seen.count is None and seen.text is None:
                return Check(result.PROMPT, "not checked", "the endpoint does not count a prompt's tokens")
            if seen.ids is None:
                told = "number of tokens, which is all that it tells"
                if seen.text:
                    told = "text and number of tokens"
        return Check(result.PROMPT, "same", f"the {told}")

    def _system_prompt(self) -> Check:
        system_prompt = self._spec.prompting.system_prompt
        if not system_prompt or not self._spec.is_chat:
            return Check(result.SYSTEM_PROMPT, "not checked", "the run has none")
        question = next((each for each in self._questions.plain if each.has_system(system_prompt)), None)
        if question is None:
            return Check(result.SYSTEM_PROMPT, "not checked", "each of these rows has a system message of its own")
        seen = self._served.prompt(question.body(leaving_out=system_prompt))
        if seen.count is None and seen.text is None:
            return Check(result.SYSTEM_PROMPT, "not checked", "the endpoint does not count a prompt's tokens")
        difference = prompt_difference(self._spec.tokenizer, question.ids, seen)
        if difference:
            text = f"A chat with no system message does not get the run's, {quoted(system_prompt)}. {difference.text}"
            return self._differs(result.SYSTEM_PROMPT, "system_prompt_lost", text)
        return Check(result.SYSTEM_PROMPT, "same", "a chat with no system message gets the run's")

    # How its answer is read

    @cached_property
    def _plain_answers(self) -> list[Answer]:
        return [self._answer(question) for question in self._questions.plain]

    def _answer(self, question: Question) -> Answer:
        """llama.cpp fails on an answer that is not valid text, as a broken model's may be. A shorter one is tried."""
        room = (self._spec.position_limit or 1 << 30) - len(question.ids)
        longest = min(self._max_new_tokens, room)
        for length in (longest, *(each for each in _SHORTER if each < longest)):
            answer = self._answer_within(question, length)
            if answer:
                return answer
        return Answer(question, Reply(said("assistant", ""), False, 0, []), [], {}, is_as_written=False)

    def _answer_within(self, question: Question, length: int) -> Answer | None:
        reply = self._served.reply(self._body(question) | {"max_tokens": length})
        if reply:
            return read_answer(self._encoder, question, reply, self._stops)
        return None

    def _in_tokens(self, answer: Answer) -> Answer:
        """Return the answer, or if its tokens cannot be told, a shorter one whose tokens can."""
        for length in _SHORTER:
            if not answer.ids and length < (answer.reply.length or 0):
                answer = self._answer_within(answer.question, length) or answer
        return answer

    def _body(self, question: Question) -> Json:
        return question.body(leaving_out=self._spec.prompting.system_prompt)

    def _stop_token(self) -> Check:
        for answer in self._plain_answers:
            passed = self._stop_passed_in(answer)
            if passed is not None:
                return self._missing_stop(passed, f" This is {answer.question.origin}.")
        trained = self._encoder.template_stop_token_ids or self._stops[:1]
        forced = {token: self._stops_when_forced(token) for token in trained}
        for token, stopped in forced.items():
            if stopped is False:
                return self._missing_stop(token, "")
        if forced and all(forced.values()):
            names = " and ".join(self._spec.tokenizer.convert_ids_to_tokens(trained))
            return Check(result.STOP_TOKEN, "same", f"it stops at {names}")
        ended = sum(answer.reply.finished for answer in self._plain_answers)
        if ended:
            return Check(result.STOP_TOKEN, "same", f"{ended} answers ended, and none went past a stop token")
        return Check(result.STOP_TOKEN, "not checked", f"no answer ended within {self._max_new_tokens:,} tokens")

    def _stop_passed_in(self, answer: Answer) -> int | None:
        """Return a stop token that the model wrote more after, or that was left in the answer's text."""
        for token in self._stops:
            text = self._spec.tokenizer.decode([token])
            is_passed = any(scored.id == token for scored in answer.reply.scored[:-1])
            if is_passed or (text.strip() and text in answer.reply.message["content"]):
                return token
        return None

    def _stops_when_forced(self, token: int) -> bool | None:
        """Have the model write nothing but this token. None if the endpoint cannot be made to."""
        if self._served.engine == OLLAMA:
            return None
        body = self._body(self._questions.plain[0]) | {"max_tokens": 3, "logit_bias": {str(token): _FORCED}}
        try:
            reply = self._served.reply(body)
        except EndpointError as error:
            if error.status not in _REFUSALS:
                raise
            return None
        if reply is None:
            return None
        written = reply.message["content"] + reply.message.get("reasoning_content", "")
        is_other = any(scored.id not in (token, None) for scored in reply.scored)
        if is_other or written.replace(self._spec.tokenizer.decode([token]), "").strip():
            return None
        return reply.finished

    def _missing_stop(self, token: int, where: str) -> Check:
        name = self._spec.tokenizer.convert_ids_to_tokens(token)
        text = f"It does not stop at {name} (id {token}), which ends the run's answers.{where}"
        return self._differs(result.STOP_TOKEN, "stop_token_missing", text)

    def _tool_calls(self) -> Check:
        if not self._questions.with_tools:
            return Check(result.TOOL_CALLS, "not checked", "these rows have no tools")
        reordered = False
        for question in self._questions.with_tools:
            seen = self._served.prompt(self._body(question))
            difference = prompt_difference(self._spec.tokenizer, question.ids, seen)
            if difference and difference.code == REORDERED:
                reordered = True
                question = replace(question, ids=seen.ids or self._ids_of(str(seen.text), like=question.ids))
                difference = None
            if difference is None:
                self._tool_answers.append(self._answer(question))
                difference = self._calls_difference(self._tool_answers[-1])
            if difference:
                code = "tools_differ"
                if difference.code in ("prompt_cut", "stop_token_missing"):
                    code = difference.code
                return self._differs(
                    result.TOOL_CALLS, code, f"With tools: {difference.text} This is {question.origin}."
                )
        calls = sum(len(answer.reply.message.get("tool_calls", ())) for answer in self._tool_answers)
        shown = (
            "the tools are shown alike, but for the order of their keys" if reordered else "the tools are shown alike"
        )
        if calls:
            read = f"{calls} calls were read alike"
        else:
            read = "no answer had a call"
        return Check(result.TOOL_CALLS, "same", f"{shown}; {read}")

    def _ids_of(self, text: str, like: list[int]) -> list[int]:
        ids = self._encoder.text.encode(text)
        return ids if ids[:1] == like[:1] else like[:1] + ids  # the engine adds BOS

    def _calls_difference(self, answer: Answer) -> Difference | None:
        passed = self._stop_passed_in(answer)
        if passed is not None:
            return Difference("stop_token_missing", self._missing_stop(passed, "").text)
        ours = self._read_by_the_run(answer).get("tool_calls")
        theirs = answer.reply.message.get("tool_calls")
        if not answer.reply.finished or ours == theirs or (theirs and not (ours and answer.is_as_written)):
            return None
        if theirs:
            return Difference(
                "tools_differ", f"The model wrote the calls {ours!s:.200}, and {theirs!s:.200} came back."
            )
        content = quoted(answer.reply.message["content"])
        return Difference("tools_differ", f"The model called a tool, and no call came back, but the text {content}.")

    def _read_by_the_run(self, answer: Answer) -> Message:
        """Return the message that the run's own parser makes of what the model wrote, or else of what came back."""
        prompt = answer.question.ids
        if not answer.is_as_written:
            return self._parser.parse(answer.reply.message["content"], answer.question.tools)
        text = completion_text(
            self._spec.tokenizer, prompt, [token for token in answer.ids if token not in self._stops]
        )
        return self._parser.parse(text, answer.question.tools, prompt_end(self._spec.tokenizer, prompt))

    @cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(self._encoder.template)

    def _reasoning(self) -> Check:
        if not self._spec.is_chat:
            return Check(result.REASONING, "not checked", "the run continues text")
        answers = [*self._plain_answers, *self._tool_answers]
        left_in = [answer for answer in answers if self._has_reasoning_as_answer(answer)]
        finished = [answer for answer in answers if answer.reply.finished]
        text = ""
        if left_in:
            answer = left_in[0]
            text = f"The model's reasoning comes back as its answer: {quoted(answer.reply.message['content'])}."
        elif finished and all(map(self._has_answer_as_reasoning, finished)):
            answer = finished[0]
            text = f"The model's answer comes back as reasoning: {quoted(answer.reply.message['reasoning_content'])}."
        if text:
            return self._differs(result.REASONING, "reasoning_differs", f"{text} This is {answer.question.origin}.")
        count = sum("reasoning_content" in answer.reply.message for answer in answers)
        if not count:
            return Check(result.REASONING, "not checked", "no answer had any")
        return Check(result.REASONING, "same", f"it is set apart in {count} answers")

    def _has_reasoning_as_answer(self, answer: Answer) -> bool:
        return "reasoning_content" not in answer.reply.message and "reasoning_content" in self._read_by_the_run(answer)

    def _has_answer_as_reasoning(self, answer: Answer) -> bool:
        message = answer.reply.message
        has_only_reasoning = "reasoning_content" in message and not message["content"] and "tool_calls" not in message
        return has_only_reasoning and "reasoning_content" not in self._read_by_the_run(answer)

    # What it writes

    def _scores(self) -> Check:
        answers = [self._in_tokens(answer) for answer in (*self._plain_answers, *self._tool_answers)]
        answers = [answer for answer in answers if answer.ids]
        if not answers:
            return self._differs(result.ANSWERS, "other_weights", "No answer of the endpoint has tokens of the run's.")
        console.say(f"Scoring the endpoint's answers with {self._spec.name}")
        check = self._judged(answers, *compare_scores(open_unmerged(self._spec), answers, self._stops, self._bits))
        if check.outcome == "differs" and quantized_by_run(self._spec):  # an export may merge into the original weights
            original = open_unmerged(replace(self._spec, quantization=None))
            other = self._judged(answers, *compare_scores(original, answers, self._stops, self._bits))
            if other.code != "other_weights":
                return replace(other, text=f"{other.text} (on the base's original weights)")
        return check

    def _judged(self, answers: list[Answer], distances: Distances | None, choices: Choices) -> Check:
        if distances and not distances.agrees:
            return self._other_scores(distances)
        for answer in self._plain_answers:
            for scored in answer.reply.scored:
                if max(scored.likeliest.values(), default=scored.log_prob) > scored.log_prob + _NOT_THE_LIKELIEST:
                    text = f"At temperature 0 it does not take its likeliest token. This is {answer.question.origin}."
                    return self._differs(result.ANSWERS, "not_greedy", text)
        if choices.ended_early and choices.ended_early == choices.parted:
            answer = answers[choices.ended_early[0]]
            text = f"It ends an answer that the run goes on with: {quoted(answer.reply.message['content'])}."
            return self._differs(result.STOP_TOKEN, "stops_early", f"{text} This is {answer.question.origin}.")
        same = f"the same likeliest token at {choices.same} of {choices.positions} positions"
        if distances:
            return Check(result.ANSWERS, "same", f"{same}; {self._in_words(distances)}")
        if len(choices.parted) <= len(answers) // 8:
            return Check(
                result.ANSWERS, "same", f"{same}; the endpoint gives no log-probs, so small changes are unseen"
            )
        if choices.ran_on == choices.parted and not any(answer.reply.finished for answer in answers):
            return self._missing_stop((self._encoder.template_stop_token_ids or self._stops)[0], "")
        answer = answers[choices.parted[0]]
        text = (
            f"{len(choices.parted)} of {len(answers)} answers are not the run's, such as "
            f"{quoted(answer.reply.message['content'])} to {answer.question.origin}."
        )
        if len(choices.as_start) > len(choices.parted) / 2:
            return self._differs(result.ANSWERS, "base_model", f"{text} The base model would write them.")
        return self._differs(result.ANSWERS, "other_weights", text)

    def _other_scores(self, distances: Distances) -> Check:
        if not distances.is_scaled or distances.share is None:
            return self._differs(result.ANSWERS, "other_weights", f"It is another model: {self._in_words(distances)}.")
        if distances.share < _NEXT_TO_NOTHING:
            text = f"It serves the base model, and not the tuned one: {self._in_words(distances)}."
            return self._differs(result.ANSWERS, "base_model", text)
        what = "the run's update at another size"
        if self._spec.adapter:
            what = "the adapter at another scale"
        return self._differs(result.ANSWERS, "other_scale", f"It seems to serve {what}: {self._in_words(distances)}.")

    def _in_words(self, distances: Distances) -> str:
        if self._bits == SIXTEEN_BITS:
            rounding = "16 bits"
        else:
            rounding = f"about {self._bits:.0f} bits"
        text = f"log-probs are {distances.endpoint:.2g} nats apart, where {rounding} allow {distances.allowed:.2g}"
        if distances.share is None:
            return text
        if distances.agrees and distances.share_margin >= 1:
            return f"{text}; the run's change is smaller than that rounding, so its base would pass too"
        text += f"; it has {round(100 * distances.share)}% of the run's change"
        if distances.agrees and distances.share_margin > _WIDE_MARGIN:
            text += f", give or take {distances.share_margin:.0%} for that rounding, so a wrong scale may not show"
        return text
