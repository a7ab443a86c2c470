"""The entries of Axolotl's `datasets`, `test_datasets` and `pretraining_dataset`."""

from pathlib import Path

from truetune.config.dialects.sources import (
    ALPACA_ALONE,
    ALPACA_WITH_INPUT,
    hub_sources,
    llama3,
    named_template,
    turns,
)
from truetune.config.dialects.translation import (
    Raw,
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


def _message_keys(translation: Translation, value: Raw) -> None:
    if any(theirs not in _MESSAGE_KEYS.get(ours, (ours,)) for ours, theirs in value.items()):
        translation.refuse(_RENAME, "data")


def _roles(translation: Translation, value: Raw) -> None:
    if any(not set(words(theirs)) <= _ROLES.get(ours, set()) for ours, theirs in value.items()):
        translation.refuse(_RENAME, "data")


def _roles_to_train(translation: Translation, value: Raw) -> None:
    if not set(words(value)) <= _ROLES["assistant"]:
        translation.refuse("either the answers are trained, or every token", "train_on")


_ENTRY: dict[str, Rule] = {
    **keys(later, "path name split revision data_files type field text_column chat_template chat_template_jinja"),
    **keys(later, "field_messages field_chosen field_rejected field_tools conversation drop_system_message"),
    "message_property_mappings": _message_keys,
    "message_field_role": lambda translation, value: _message_keys(translation, {"role": value}),
    "message_field_content": lambda translation, value: _message_keys(translation, {"content": value}),
    "message_field_training": refused(_RENAME, unless=("train", "weight"), setting="data"),
    "field_thinking": refused(_RENAME, unless=("thinking", "reasoning", "reasoning_content"), setting="data"),
    "roles": _roles,
    "roles_to_train": _roles_to_train,
    **keys(refused("each trained answer has its end token trained", unless=("turn",)), "train_on_eos train_on_eot"),
    **keys(refused("slice the split, as in train[:10%]", unless=(0, 1, 1.0), setting="data"), "shards weight skip"),
    **keys(ignored, "ds_type trust_remote_code preprocess_shards template_thinking_key shards_idx"),
    "split_thinking": differs("only a leading <think> block is read as reasoning, and other tags stay text"),
}


def datasets(translation: Translation) -> None:
    """Set `data` and `eval_data`, with the objective and the chat template that their types ask for."""
    formats: set[str] = set()
    for key, setting in {"datasets": "data", "pretraining_dataset": "data", "test_datasets": "eval_data"}.items():
        given = translation.get(key) or []
        entries = given if isinstance(given, list) else [given]
        sources = []
        for entry in entries:
            described = {"path": entry} if isinstance(entry, str) else entry
            sources += _sources(translation, key, setting, described, formats)
        translation.key = key
        if sources:
            translation.set(setting, sources)
    translation.key = "chat_template"
    if formats == {"text"}:
        translation.set("objective", "pretrain")
    elif formats and not translation.has("objective"):
        translation.set("objective", "sft")
    _set_template(translation, formats - {"text"})


def _sources(
    translation: Translation, key: str, setting: str, entry: dict[str, Raw], formats: set[str]
) -> list[dict[str, Raw]]:
    """Return the sources of one entry, and add the format that it asks for to `formats`."""
    translation.key = key
    translation.section(key, entry, _ENTRY)
    if not entry.get("path"):
        translation.refuse(f"an entry has no path: {entry!r:.80}")
        return []
    translation.key = f"{key}.type"
    template, details = _read_type(translation, entry, "pretrain" if key == "pretraining_dataset" else "chat_template")
    if setting in translation.fixed and "prompt_format" in details:  # `raw` without it would join bare columns
        translation.note(f"{setting} is given, and its rows are read by their shape and put in the chat template")
        template = _template(translation.given) or "tokenizer_default"
    formats.add(template)
    return hub_sources(entry, setting == "eval_data", **details)


def _set_template(translation: Translation, templates: set[str]) -> None:
    if len(templates) > 1:
        translation.refuse(
            "the data sets ask for different prompt formats, and a run has one. Name it", "chat_template"
        )
        return
    template = min(templates, default="tokenizer_default")
    if template.startswith("tokenizer_default"):
        fallback = template.partition("_fallback_")[2]
        if fallback:
            translation.note(f"a model with no template of its own gets `plain`, not {fallback}. See --chat_template")
    elif "{" in template or Path(template).suffix:
        translation.set("chat_template", template)
    else:
        named_template(translation, template, _TEMPLATES)


def _read_type(translation: Translation, entry: dict[str, Raw], usual: str) -> tuple[str, dict[str, Raw]]:
    """The chat template that an entry asks for, or "text", and how its columns are read."""
    kind = entry.get("type") or usual
    if isinstance(kind, dict):
        return "raw", _own_format(translation, kind)
    family, _, style = kind.replace(":", ".").partition(".")
    if family in ("completion", "pretrain"):
        return "text", {"columns": {"text": entry.get("field") or entry.get("text_column") or "text"}}
    forms = _ALPACA.get(style or "instruct")
    if family == "alpaca" and forms:
        prompts = [form % preamble for form, preamble in zip(forms, (ALPACA_WITH_INPUT, ALPACA_ALONE), strict=True)]
        return "raw", {"prompt_format": prompts, "columns": _UNREAD | {"completion": "output"}}
    if family in ("chatml", "llama3"):  # preference rows, whose columns truetune knows by name
        return family, {}
    template = _template(entry) or entry.get("conversation") or _template(translation.given) or "tokenizer_default"
    if family not in ("chat_template", "sharegpt", "bradley_terry"):
        translation.refuse(
            f"{kind} is a Python prompt strategy. Describe the rows with columns and prompt_format", "data"
        )
    columns = {} if translation.has("objective") else {"label": ""}
    for part in ("messages", "chosen", "rejected", "tools"):
        if entry.get(f"field_{part}"):
            columns[part] = entry[f"field_{part}"]
    return template, {"columns": columns, "drop_system_message": is_on(entry.get("drop_system_message"))}


def _template(config: dict[str, Raw]) -> str | None:
    named = config.get("chat_template")
    if named in (None, "jinja"):
        return config.get("chat_template_jinja")
    return str(named)


def _own_format(translation: Translation, kind: dict[str, Raw]) -> dict[str, Raw]:
    """Formats name parts, such as `{instruction}`, where truetune's name columns."""
    if kind.keys() & {"prompt_format", "field_chosen", "field_completion"}:
        _refuse_answer_formats(translation, kind)
        answers = {part: kind.get(f"field_{part}") for part in ("chosen", "rejected", "completion", "label")}
        forms = [kind.get("prompt_format") or "{prompt}"]
    else:
        answers = {"completion": kind.get("field_output") or "output"}
        forms = _instruction_forms(kind)
    for part in ("instruction", "input", "system", "prompt"):
        column = kind.get(f"field_{part}") or part
        forms = [form.replace(_slot(part), _slot(column)) for form in forms]
    return {"prompt_format": forms, "columns": _UNREAD | {part: column for part, column in answers.items() if column}}


def _refuse_answer_formats(translation: Translation, kind: dict[str, Raw]) -> None:
    for part in ("chosen", "rejected", "completion"):
        bare = (_slot(part), _slot(kind.get(f"field_{part}")))
        if kind.get(f"{part}_format", _slot(part)).strip() not in bare:
            translation.refuse(f"{part}_format adds text to an answer, which only a chat template can", "data")


def _instruction_forms(kind: dict[str, Raw]) -> list[str]:
    """Return the prompts for a row with and without a system text, each with and without an input."""
    forms = [kind.get("format") or "{instruction} {input} ", kind.get("no_input_format") or "{instruction} "]
    frame = kind.get("system_format") or "{system}"
    fixed = str(kind.get("system_prompt") or "").replace("{", "{{").replace("}", "}}")
    openings = [frame, frame.replace("{system}", fixed) if fixed else ""]
    return [opening + form for opening in openings for form in forms]


def _slot(name: object) -> str:
    return f"{{{name}}}"
