"""Choose the chat template: the model's own, a file, or one of the built-in formats."""

from pathlib import Path
from typing import TYPE_CHECKING

from truetune.data.rendering.template_defaults import TemplateDefaults, split_defaults
from truetune.errors import InputError
from truetune.notices import notice

if TYPE_CHECKING:  # the web page imports this module, and starts without transformers
    from transformers import PreTrainedTokenizerBase

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_TOOLS = "{% for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}"
_BODY = (
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ message['content'] }}"
    "{% for call in message.tool_calls or [] %}"
    "{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}"
    "{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' }}"
    "{% endfor %}"
)
BUILT_IN = {
    "chatml": (
        "{% if tools %}{{ '<|im_start|>system\\nTools:' }}" + _TOOLS + "{{ '<|im_end|>\\n' }}{% endif %}"
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}" + _BODY + "{{ '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "plain": (
        "{% if tools %}### Tools:" + _TOOLS + "{{ '\\n\\n' }}{% endif %}"
        "{% for message in messages %}{{ '### ' + message['role'] | capitalize + ':\\n' }}" + _BODY + ""
        "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    "raw": (
        "{% for message in messages %}{{ message['content'] }}"
        "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}


def install_template(tokenizer: "PreTrainedTokenizerBase", choice: str | None) -> None:
    """Put the template on the tokenizer, so that the saved model carries it."""
    if choice is None and tokenizer.chat_template:
        return
    if choice is None:
        notice(
            "plain_template",
            "The model has no chat template, so it gets the plain format (`### User:`, `### Assistant:`, EOS).",
            remedy="For another, set `chat_template` to chatml, raw or a Jinja file.",
        )
    choice = choice or "plain"
    if choice not in BUILT_IN:
        _, tokenizer.chat_template = split_defaults(_read(choice))
        return
    if choice == "chatml":
        added = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in _CHATML_TOKENS if token not in added], special_tokens=True)
    else:
        need_eos(tokenizer)
    opens_with_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = ("{{ bos_token }}" if opens_with_bos else "") + BUILT_IN[choice]


def defaults_of(choice: str | None) -> TemplateDefaults:
    """Return the defaults that `install_template` leaves out of a template that a run saved."""
    if choice is None or choice in BUILT_IN:
        return TemplateDefaults()
    defaults, _ = split_defaults(_read(choice))
    return defaults


def need_eos(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Refuse a tokenizer that has no end token."""
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token to end a text with. Set `eos_token` in its config.")


def is_inline(choice: str) -> bool:
    """Return whether it is a template's own text, which is never opened as a file."""
    return "{{" in choice or "{%" in choice


def _read(choice: str) -> str:
    if is_inline(choice):
        return choice
    try:
        return Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(
            f"chat_template: {choice} cannot be read ({cause}). Name a Jinja file, or {', '.join(BUILT_IN)}.",
            settings=["chat_template"],
        ) from None
