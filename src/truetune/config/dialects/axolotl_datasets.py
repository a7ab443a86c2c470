"""The entries of Axolotl's `datasets`, `test_datasets` and `pretraining_dataset`."""

from pathlib import Path
from typing import Any

from truetune.config.dialects.sources import (
    ALPACA_ALONE,
    ALPACA_WITH_INPUT,
    hub_sources,
    llama3,
    named_template,
    turns,
)
from truetune.config.dialects.translation import (
    Rule,
    Translation,
    differs,
    ignored,
    is_on,
    keys,
    later,
    refused,
    words,
)

_TEMPLATES = {
    **{name: name for name in ("chatml", "plain", "raw")},
    "llama3": llama3("(message.content | trim)"),
    "gemma": turns(
        "<start_of_turn>user\n%s<end_of_turn>\n",
        "<start_of_turn>model\n%s<end_of_turn>\n",
        opening="{{ bos_token or '' }}",
        content="(message.content | trim)",
    ),
    "alpaca": turns("### Instruction:\n%s\n\n", "### Response:\n%s</s>\n\n", "%s\n\n", "{{ bos_token or '' }}"),
}
# By the style after `alpaca:`, the prompt with an input and without one.
_ALPACA = {
    "instruct": (
        "%s\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "%s\n\n### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": ("SYSTEM: %s\nUSER: {instruction}\n{input}\nASSISTANT:", "SYSTEM: %s\nUSER: {instruction}\nASSISTANT:"),
    "phi": (
        "<|system|>\n%s<|end|>\n<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|system|>\n%s<|end|>\n<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
_UNREAD = dict.fromkeys(("system", "history", "tools"), "")  # by a prompt's format, though truetune knows these names
_ROLES = {
    "user": {"user", "human"},
    "assistant": {"assistant", "gpt", "model"},
    "system": {"system"},
    "tool": {"tool", "observation"},
}
_MESSAGE_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
_RENAME = "truetune does not read messages spelled this way. Rename them in the data"


def _message_keys(t: Translation, value: Any) -> None:
    if any(theirs not in _MESSAGE_KEYS.get(ours, (ours,)) for ours, theirs in value.items()):
        t.refuse(_RENAME, "data")


def _roles(t: Translation, value: Any) -> None:
    if any(not set(words(theirs)) <= _ROLES.get(ours, set()) for ours, theirs in value.items()):
        t.refuse(_RENAME, "data")


def _roles_to_train(t: Translation, value: Any) -> None:
    if not set(words(value)) <= _ROLES["assistant"]:
        t.refuse("either the answers are trained, or every token", "train_on")


_ENTRY: dict[str, Rule] = {
    **keys(later, "path name split revision data_files type field text_column chat_template chat_template_jinja"),
    **keys(later, "field_messages field_chosen field_rejected field_tools conversation drop_system_message"),
    "message_property_mappings": _message_keys,
    "message_field_role": lambda t, value: _message_keys(t, {"role": value}),
    "message_field_content": lambda t, value: _message_keys(t, {"content": value}),
    "message_field_training": refused(_RENAME, unless=("train", "weight"), setting="data"),
    "field_thinking": refused(_RENAME, unless=("thinking", "reasoning", "reasoning_content"), setting="data"),
    "roles": _roles,
    "roles_to_train": _roles_to_train,
    **keys(refused("each trained answer has its end token trained", unless=("turn",)), "train_on_eos train_on_eot"),
    **keys(refused("slice the split, as in train[:10%]", unless=(0, 1, 1.0), setting="data"), "shards weight skip"),
    **keys(ignored, "ds_type trust_remote_code preprocess_shards template_thinking_key shards_idx"),
    "split_thinking": differs("only a leading <think> block is read as reasoning, and other tags stay text"),
}


def datasets(t: Translation) -> None:
    formats: set[str] = set()
    for key, name in {"datasets": "data", "pretraining_dataset": "data", "test_datasets": "eval_data"}.items():
        given, sources = t.get(key) or [], []
        for entry in given if isinstance(given, list) else [given]:
            entry = {"path": entry} if isinstance(entry, str) else entry
            t.key = key
            t.section(key, entry, _ENTRY)
            if not entry.get("path"):
                t.refuse(f"an entry has no path: {entry!r:.80}")
                continue
            t.key = f"{key}.type"
            template, details = _read_type(t, entry, "pretrain" if key == "pretraining_dataset" else "chat_template")
            if name in t.fixed and "prompt_format" in details:  # `raw` without it would join bare columns
                t.note(f"{name} is given, and its rows are read by their shape and put in the chat template")
                template = _template(t.given) or "tokenizer_default"
            formats.add(template)
            sources += hub_sources(entry, name == "eval_data", **details)
        t.key = key
        if sources:
            t.set(name, sources)
    t.key = "chat_template"
    if formats == {"text"}:
        t.set("objective", "pretrain")
    elif "objective" not in t.values and formats:
        t.set("objective", "sft")
    if len(formats := formats - {"text"}) > 1:
        t.refuse("the data sets ask for different prompt formats, and a run has one. Name it", "chat_template")
    elif (template := min(formats, default="tokenizer_default")).startswith("tokenizer_default"):
        if fallback := template.partition("_fallback_")[2]:
            t.note(f"a model with no template of its own gets `plain`, not {fallback}. See --chat_template")
    elif "{" in template or Path(template).suffix:
        t.set("chat_template", template)
    else:
        named_template(t, template, _TEMPLATES)


def _read_type(t: Translation, entry: dict[str, Any], usual: str) -> tuple[str, dict[str, Any]]:
    """The chat template that an entry asks for, or "text", and how its columns are read."""
    kind = entry.get("type") or usual
    if isinstance(kind, dict):
        return "raw", _own_format(t, kind)
    family, _, style = kind.replace(":", ".").partition(".")
    if family in ("completion", "pretrain"):
        return "text", {"columns": {"text": entry.get("field") or entry.get("text_column") or "text"}}
    if family == "alpaca" and (forms := _ALPACA.get(style or "instruct")):
        prompts = [form % preamble for form, preamble in zip(forms, (ALPACA_WITH_INPUT, ALPACA_ALONE), strict=True)]
        return "raw", {"prompt_format": prompts, "columns": _UNREAD | {"completion": "output"}}
    if family in ("chatml", "llama3"):  # preference rows, whose columns truetune knows by name
        return family, {}
    template = next(
        filter(None, (_template(entry), entry.get("conversation"), _template(t.given))), "tokenizer_default"
    )
    if family not in ("chat_template", "sharegpt", "bradley_terry"):
        t.refuse(f"{kind} is a Python prompt strategy. Describe the rows with columns and prompt_format", "data")
    columns = {part: entry.get(f"field_{part}") for part in ("messages", "chosen", "rejected", "tools")}
    hidden = {} if "objective" in t.values else {"label": ""}
    drops = {"drop_system_message": True} if is_on(entry.get("drop_system_message")) else {}
    return template, {"columns": hidden | {part: column for part, column in columns.items() if column}, **drops}


def _template(config: dict[str, Any]) -> str | None:
    named = config.get("chat_template")
    return config.get("chat_template_jinja") if named in (None, "jinja") else str(named)


def _own_format(t: Translation, kind: dict[str, Any]) -> dict[str, Any]:
    """Formats name parts, such as `{instruction}`, where truetune's name columns."""
    parts = ("instruction", "input", "system", "prompt")
    names = {part: f"{{{kind.get(f'field_{part}') or part}}}" for part in parts}
    if "prompt_format" in kind or "field_chosen" in kind or "field_completion" in kind:
        for part in ("chosen", "rejected", "completion"):
            if kind.get(f"{part}_format", f"{{{part}}}").strip() not in (
                f"{{{part}}}",
                f"{{{kind.get(f'field_{part}')}}}",
            ):
                t.refuse(f"{part}_format adds text to an answer, which only a chat template can", "data")
        answers = {part: kind.get(f"field_{part}") for part in ("chosen", "rejected", "completion", "label")}
        forms = [kind.get("prompt_format") or "{prompt}"]
    else:
        answers = {"completion": kind.get("field_output") or "output"}
        forms = [kind.get("format") or "{instruction} {input} ", kind.get("no_input_format") or "{instruction} "]
        frame = kind.get("system_format") or "{system}"
        fixed = str(kind.get("system_prompt") or "").replace("{", "{{").replace("}", "}}")
        openings = [frame, frame.replace("{system}", fixed) if fixed else ""]
        forms = [opening + form for opening in openings for form in forms]
    for part, column in names.items():
        forms = [form.replace(f"{{{part}}}", column) for form in forms]
    return {"prompt_format": forms, "columns": _UNREAD | {part: column for part, column in answers.items() if column}}
