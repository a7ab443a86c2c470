"""Choose the chat template: the model's own, a file, or one of the built-in formats."""

from pathlib import Path
from typing import Any

from truetune import console
from truetune.errors import InputError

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


def install_template(tokenizer: Any, choice: str | None) -> None:
    """Put the template on the tokenizer, so that the saved model carries it."""
    if choice is None and tokenizer.chat_template:
        return
    if choice is None:
        console.notice(
            "The model has no chat template, so it gets the plain format (`### User:`, `### Assistant:`, EOS). "
            "Others: --chat_template chatml, raw or a Jinja file."
        )
    if (choice := choice or "plain") not in BUILT_IN:
        tokenizer.chat_template = _read(choice)
        return
    if choice == "chatml":
        if new := [token for token in ("<|im_start|>", "<|im_end|>") if token not in tokenizer.get_added_vocab()]:
            tokenizer.add_tokens(new, special_tokens=True)
    else:
        need_eos(tokenizer)
    opens_with_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = ("{{ bos_token }}" if opens_with_bos else "") + BUILT_IN[choice]


def need_eos(tokenizer: Any) -> None:
    if tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no EOS token to end a text with. Set `eos_token` in its config.")


def is_inline(choice: str) -> bool:
    """Whether it is a template's own text, which is never opened as a file."""
    return "{{" in choice or "{%" in choice


def _read(choice: str) -> str:
    if is_inline(choice):
        return choice
    try:
        return Path(choice).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(
            f"chat_template: {choice} cannot be read ({cause}). Name a Jinja file, or {', '.join(BUILT_IN)}."
        ) from None
