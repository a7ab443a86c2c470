"""How engines are to prompt a GGUF: the template that goes into the file, and the Modelfile beside it."""

import copy
from contextlib import suppress
from pathlib import Path

from truetune.data.rendering.template import probe_call, probe_tool
from truetune.data.rendering.turns import Turns
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.messages import said
from truetune.data.schemas.rows import BadRow, Dropped
from truetune.errors import InputError
from truetune.exporting.gguf_file.ollama import NO_REASONING, modelfile
from truetune.exporting.gguf_file.vocabulary import adds_bos
from truetune.exporting.rows import find_probe
from truetune.model.spec import ModelSpec
from truetune.notices import notice

_REASONING = {"enable_thinking": True}
_NEVER_REASON = "{%- set enable_thinking = false %}\n"


class ChatFiles:
    """What a whole model's file and an adapter's share.

    Attributes:
        spec: The model, with the template that the file is to have.
        tokenizer: Its template has the run's defaults in it.
        marks: The special tokens that the model writes around reasoning and tool calls.
    """

    def __init__(self, spec: ModelSpec) -> None:
        if not spec.head.predicts_tokens:
            raise InputError(
                "This is a reward model, which gives scores and not text, so it has no GGUF.",
                remedy="Use `format=merged`.",
            )
        self.is_chat = spec.is_chat
        self.stop_token_ids = list(spec.prompting.stop_token_ids)
        self.spec = spec
        self.marks: set[str] = set()
        if self.is_chat:
            with suppress(InputError, BadRow):  # the template wants other roles
                self.marks = _written_marks(spec)
                self.spec = _with_reasoning_as_trained(spec)
        self.tokenizer = self.spec.tokenizer_to_save()

    def prompt(self, chat: list[dict[str, str]]) -> list[int]:
        """Return the tokens that the file's template gives a chat."""
        return list(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def write_modelfile(
        self, folder: Path, architecture: str, model: str, adapter: str | None = None, bos_is_added: bool | None = None
    ) -> None:
        """Write the Modelfile for these files. `bos_is_added` is what the model's file says, if we did not write it."""
        if bos_is_added is None:
            bos_is_added = adds_bos(self.tokenizer, self.is_chat)
        paths = [path for path, _ in find_probe(self.spec).signed_paths()]
        text = modelfile(
            model,
            self.tokenizer,
            self.stop_token_ids,
            self.is_chat,
            bos_is_added,
            self.spec.prompting.system_prompt,
            architecture=architecture,
            adapter=adapter,
            answers="".join(self.tokenizer.decode(path.tokens[path.targets]) for path in paths),
        )
        (folder / "Modelfile").write_text(text, encoding="utf-8")


def _with_reasoning_as_trained(spec: ModelSpec) -> ModelSpec:
    """llama.cpp and Ollama turn reasoning on for any template that can, so a run's default would not reach them."""
    template = RowEncoder(spec.prompting).template
    was_off = template.with_variables(NO_REASONING).frame == template.frame != template.with_variables(_REASONING).frame
    if not was_off or spec.precision is None or not isinstance(spec.tokenizer.chat_template, str):
        return spec
    notice(
        "reasoning_kept_off",
        "The run was trained with reasoning off. llama.cpp and Ollama would turn it on, so the GGUF's template keeps "
        "it off, whatever a request says.",
    )
    tokenizer = copy.copy(spec.tokenizer)
    tokenizer.chat_template = _NEVER_REASON + spec.tokenizer.chat_template
    return spec.prompted(tokenizer=tokenizer)


def _written_marks(spec: ModelSpec) -> set[str]:
    template = RowEncoder(spec.prompting).template.with_variables(_REASONING)
    answer = said("assistant", "a")
    call = said("assistant", "") | {"tool_calls": [probe_call("f", "a")]}
    marks: set[str] = set()
    for message in (call, call | {"reasoning_content": "a"}, answer | {"reasoning_content": "a"}):
        with suppress(Dropped):
            tools = [probe_tool("f")] if "tool_calls" in message else None
            marks.update(
                template.encoder.markers.findall(Turns(template).texts([said("user", "a"), message], tools)[1])
            )
    return marks - set(spec.tokenizer.convert_ids_to_tokens(list(spec.prompting.stop_token_ids)))
