"""The run's rows as a stranger would send them: messages alone, through the template in the export's own files."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from truetune.core.tree import TokenPath, Tree
from truetune.data.row_encoder import RowEncoder
from truetune.errors import InputError
from truetune.exporting.rows import QUESTION
from truetune.exporting.writer import Prompter
from truetune.model.spec import ModelSpec
from truetune.notices import notice
from truetune.runs.folder import run_behind
from truetune.runs.probe import Probe

_OPENINGS = (("user",), ("system", "user"))  # a system message that is the run's default is not sent


class Stranger:
    """Prompts an export with no knowledge of its run.

    A row is kept as tokens. Its opening messages are read back from them, and count if they give those very tokens.
    """

    def __init__(self, spec: ModelSpec, prompter: Prompter) -> None:
        run = run_behind(spec.name)
        date = None
        if run and run.exists():
            date = run.config().data.template_date
        self._spec = spec
        self._prompter = prompter
        self._as_trained = RowEncoder(replace(spec.prompting, date=date))
        self._patterns = {roles: self._pattern(roles) for roles in _OPENINGS}

    def check_template(self) -> None:
        """Say so if the export's files put other tokens before an answer than the run did."""
        question = [{"role": "user", "content": QUESTION}]
        try:
            expected = RowEncoder(replace(self._spec.prompting, date=None)).chat_prompt(question).ids
        except InputError:  # the template wants other roles
            return
        found = self._prompt(question)
        if found != expected:
            decode = self._spec.tokenizer.decode
            notice(
                "export_prompted_otherwise",
                "In other programs, the exported chat template gives a question other tokens than the run gave it: "
                f"{decode(found)!r:.200}, and not {decode(expected)!r:.200}.",
            )

    def reprompted(self, probe: Probe) -> Probe | None:
        """Return the rows with the same answers, after the export's own prompts. None if that changes no token."""
        trees = [Tree(tuple(map(self._reprompted, tree.paths)), tree.desirable) for tree in probe.trees]
        if all(new.paths == old.paths for new, old in zip(trees, probe.trees, strict=True)):
            return None
        return replace(probe, trees=trees)

    def _reprompted(self, path: TokenPath) -> TokenPath:
        start = int(path.targets[0]) if len(path.targets) else len(path)
        text = self._text(path.tokens[:start].tolist())
        for roles, pattern in self._patterns.items():
            match = pattern.match(text) if pattern else None
            if match is None:
                continue
            chat = [{"role": role, "content": content} for role, content in zip(roles, match.groups(), strict=True)]
            own = self._own_prompt(chat)
            if not own or own != path.tokens[:start].tolist()[: len(own)]:
                continue
            theirs = self._prompt(chat)
            if not theirs or theirs == own:
                return path
            tokens = np.concatenate([theirs, path.tokens[len(own) :]])
            trained = np.concatenate([np.zeros(len(theirs), dtype=bool), path.trained[len(own) :]])
            return TokenPath.of(tokens, trained, path.branch)
        return path

    def _pattern(self, roles: tuple[str, ...]) -> re.Pattern[str] | None:
        """Return the text of a prompt of these messages, with a group for each one's content."""
        text = re.escape(self._text(self._own_prompt([{"role": role, "content": f"XX{role}XX"} for role in roles])))
        marks = [f"XX{role}XX" for role in roles]
        if re.findall("|".join(marks), text) != marks:
            return None
        return re.compile(re.sub("|".join(marks), "(.*?)", text), re.DOTALL)

    def _own_prompt(self, chat: list[dict[str, str]]) -> list[int]:
        try:
            return self._as_trained.chat_prompt(chat).ids
        except InputError:
            return []

    def _prompt(self, chat: list[dict[str, str]]) -> list[int]:
        with suppress(Exception):  # a template may raise anything
            return self._prompter(chat)
        return []

    def _text(self, ids: list[int]) -> str:
        return str(self._spec.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
