"""The Modelfile. Ollama's templates are Go, not Jinja, so one is worked out from what the trained template prints.

Newer versions of Ollama run the GGUF's own Jinja template where that seems to do more than the Modelfile's, with
tools or reasoning. Both are the trained one, so either choice is right.
"""

from datetime import datetime

from transformers import PreTrainedTokenizerBase

from truetune.data.rendering.template import Template
from truetune.data.tokenizers.encoder import TextEncoder
from truetune.errors import first_line
from truetune.exporting.gguf_file.go_template import date_to_fill_in, go_template
from truetune.exporting.gguf_file.layout import JsonCall, Layout, learn_layout
from truetune.inference.tool_calls import ResponseParser
from truetune.notices import notice

NO_REASONING = {"enable_thinking": False}
_QWEN_CALL = "<tool_call>\n<function="  # the one form of tagged call that Ollama reads beside any template
_GEMMA_TURN = "<|turn>"


def modelfile(
    gguf_name: str,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: list[int],
    chat: bool,
    bos_is_added: bool,
    system_prompt: str | None = None,
    *,
    architecture: str = "",
    adapter: str | None = None,
    answers: str = "",
) -> str:
    """Return a Modelfile's text.

    Args:
        gguf_name: The model's file.
        tokenizer: Its template has `system_prompt` as its default, and so has the Modelfile's.
        stop_ids: The tokens that end an answer.
        chat: Whether the model answers chats. Otherwise it continues text.
        bos_is_added: Whether the file has Ollama put BOS before a prompt.
        system_prompt: The run's.
        architecture: llama.cpp's name for the model's family.
        adapter: The file of an adapter to put on the model.
        answers: Some that the model was trained to give, which show whether it reasons.
    """
    lines = [f"FROM ./{gguf_name}"]
    if adapter:
        lines.append(f"ADAPTER ./{adapter}")
    prompting = ['TEMPLATE """{{ .Prompt }}"""']
    if chat:
        prompting = _prompting(tokenizer, architecture, tokenizer.bos_token if bos_is_added else "", answers)
    lines += prompting
    if chat and system_prompt:
        if _can_be_quoted(system_prompt):
            lines.append(f'SYSTEM """{system_prompt}"""')
        elif not any(line.startswith("TEMPLATE") for line in prompting):
            notice("modelfile_differs", "A Modelfile cannot quote this system prompt. Send it with each chat.")
    for stop in filter(None, (tokenizer.decode([index]) for index in stop_ids)):
        quote = '"""' if '"' in stop else '"'
        lines.append(f"PARAMETER stop {quote}{stop}{quote}")
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default changes even the answers at temperature 0
    return "\n".join(lines) + "\n"


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, so a text with these would end early, and the rest would be read as commands."""
    has_control_characters = not text.replace("\n", "").isprintable()
    return not ('"""' in text or text.startswith('"') or text.endswith('"') or has_control_characters)


def _prompting(tokenizer: PreTrainedTokenizerBase, architecture: str, added_bos: str, answers: str) -> list[str]:
    """Return the lines that say how chats are laid out, and how answers are read."""
    try:
        template = Template(TextEncoder(tokenizer), {"strftime_now": date_to_fill_in}, datetime.now())
        if architecture == "gemma4":
            return _gemma4(template)
        return _with_own_template(template, added_bos, answers)
    except ValueError as error:
        notice("modelfile_differs", f"The Modelfile has no TEMPLATE, so Ollama will guess one: {first_line(error)}")
        return []


def _gemma4(template: Template) -> list[str]:
    """Ollama lays out this family's chats in code of its own, whatever the Modelfile's template is."""
    unreasoned = template.with_variables(NO_REASONING)
    if _GEMMA_TURN not in template.frame[0]:
        text = "Ollama gives every Gemma 4 that family's own chat template, and this model was trained with another."
        notice("modelfile_differs", f"{text} Serve it with llama.cpp.")
    size = "small"
    if unreasoned.frame[1].endswith("<channel|>"):
        size = "large"
    parser = "gemma4"
    if template.frame == unreasoned.frame:
        parser = "gemma4-no-thinking"
    return [f"RENDERER gemma4-{size}", f"PARSER {parser}"]


def _with_own_template(template: Template, added_bos: str, answers: str) -> list[str]:
    layout = learn_layout(template)
    is_tagged = layout.tools is not None and not isinstance(layout.tools.call, JsonCall)
    if is_tagged and not layout.before_call.endswith(_QWEN_CALL):
        is_tagged = False
        layout = learn_layout(template, with_tools=False)
    _say_what_differs(template, layout)
    without_reasoning = None
    unreasoned = template.with_variables(NO_REASONING)
    if unreasoned.frame != template.frame:
        without_reasoning = learn_layout(unreasoned, with_tools=layout.tools is not None)
    # Ollama holds back structured output until reasoning has ended, so only a model that reasons is said to.
    tags = layout.reasoning_tags()
    opens_reasoning = layout.ending.rstrip().endswith(tags[0])
    reasons = opens_reasoning or without_reasoning is not None or tags[0] in answers
    call_tag = ResponseParser(template).opening.partition("{")[0]
    if "}}" in call_tag or '"' in call_tag:
        call_tag = ""
    text = go_template(layout, without_reasoning, added_bos, tags if reasons else None, call_tag)
    lines = [f'TEMPLATE """{text}"""']
    if is_tagged:
        lines.append(f"PARSER {'qwen3.5' if opens_reasoning else 'qwen3-coder'}")
    return lines


def _say_what_differs(template: Template, layout: Layout) -> None:
    if (True, False) not in layout.heads and layout.is_exact:
        text = "The chat template takes no system message, so the Modelfile's template leaves one out."
        notice("modelfile_differs", text)
    if not layout.is_exact:
        notice(
            "modelfile_differs",
            "The chat template lays out a message by its place in the conversation, which the Modelfile's template "
            "follows only in part. llama.cpp uses the trained template itself.",
        )
    if layout.tools is None and ResponseParser(template).reads_calls:
        notice(
            "modelfile_differs",
            "The chat template has tools in a form that a Modelfile cannot follow. Ollama refuses a chat with tools, "
            "unless it is new enough to run the GGUF's own template. llama.cpp takes them.",
        )
