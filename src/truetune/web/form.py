"""The Set up form's values as settings, and settings as the form's values."""

import json
import typing
from dataclasses import replace
from typing import Any

from truetune.config import FIELDS, RunConfig, build_config, combinations
from truetune.config.groups.rewards import AGENT_OPTIONS
from truetune.config.values import kind
from truetune.data.rendering.chat_templates import is_inline
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import OBJECTIVES
from truetune.runs.models.saved import saved_spec_in
from truetune.web.folders import Folders

# What the controls hold: settings by name, and `goal`, `method`, `hold_out` and `name`. A blank one is at its default.
Filled = dict[str, Any]

METHODS: dict[str, dict[str, object]] = {
    "A small adapter (LoRA)": {"lora_r": 16},
    "The whole model": {},
    "An adapter, in least memory (QLoRA)": {"lora_r": 16, "load_in_4bit": True},
}
GOALS: dict[str, str | None] = {
    "What my data shows": None,
    **{objective.goal: name for name, objective in OBJECTIVES.items() if objective.goal},
}
FOR_GOAL = {"teacher_model": "distill", "reward_funcs": "grpo"}  # each is shown, and read, with that goal only
METHOD_LABEL = "What to train"
GOAL_LABEL = "What it should learn"
HELD_OUT = 0.05
IN_VIEW = ("model", "data", "num_train_epochs", "learning_rate", *FOR_GOAL)
LABELS = {
    "model": "Model",
    "data": "Data",
    "num_train_epochs": "Passes over the data",
    "learning_rate": "Learning rate",
    "teacher_model": "Teacher",
    "reward_funcs": "Rewards",
    "output_dir": "Name of this run",
    "eval_fraction": f"Hold back {HELD_OUT:.0%} to test the model on",
}
NOT_OFFERED = (
    "trust_remote_code",
    "output_prefix",
    "output_file",
    "gpu",
    "tools",
    "environment_factory",
    "max_tool_calling_iterations",
    "tool_timeout",
    "max_running_tools",
    "agent",
    "agent_command",
    *AGENT_OPTIONS,
    "vllm_server_base_url",
    "vllm_server_timeout",
    "teacher_base_url",
    "eval_tasks",
    "judge_model",
    "judge_base_url",
)
FOLDED = tuple(name for name in FIELDS if name not in (*IN_VIEW, *NOT_OFFERED))
ONE_A_LINE = ("data", "eval_data", "sample_prompts", "new_tokens", "reward_funcs", "trainable_parameters")
PARAGRAPHS = ("system_prompt", "prompt_format", "chat_template")  # these can have several lines
SUGGESTED_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
)


def to_config(filled: Filled, folders: Folders | None = None) -> RunConfig:
    """Read the form. Settings that do not combine are refused here, before any model or data is opened.

    With `folders`, a saved model's own rounding is looked up, which “The whole model” must turn off.
    """
    given = [name for name in (*IN_VIEW, *FOLDED) if _is_given(name, filled.get(name))]
    values = {name: _parsed(name, filled[name]) for name in given}
    if "model" not in values:
        raise InputError("Choose a model.")
    if "data" not in values:
        raise InputError("Add your data: upload a file, or name one.")
    if "goal" in filled:
        values = _with_goal(values, filled["goal"])
    if "max_steps" in values and "num_train_epochs" in values:
        notice("field_overruled", "max_steps wins over num_train_epochs.", settings=["max_steps", "num_train_epochs"])
    if filled.get("hold_out") and not {"eval_data", "eval_fraction", "split"} & values.keys():
        values["eval_fraction"] = HELD_OUT
    name = str(filled.get("name") or "").strip()
    if name:
        if "output_dir" in values:
            raise InputError("The run has both a name and an output_dir. Leave one out.", settings=["output_dir"])
        if name.startswith(".") or "/" in name or "\\" in name:
            raise InputError("A run's name cannot start with a dot, or hold a slash.")
        values["output_dir"] = f"runs/{name}"
    if values.get("from_scratch") or not filled.get("method"):
        return _checked(values)
    if folders is not None and not METHODS[filled["method"]] and "lora_r" not in values:
        inherited = saved_spec_in(folders.place("model", str(values["model"]))).quantization
        if inherited is not None:  # else the run would go on with that model's adapter
            values.setdefault(inherited.setting, False)
    return _with_method(values, filled["method"])


def from_config(config: RunConfig, folders: Folders, name: str) -> Filled:
    """Return the form that gives these settings, for a run called `name`."""
    not_offered = config.changed(*NOT_OFFERED)
    if not_offered:
        raise InputError(
            f"This run sets {not_offered[0]}. Edit a copy of its run.yaml, and give that to truetune train."
        )
    values = config.to_plain(only_changed=True)
    values.pop("output_dir", None)
    fitting = [label for label, own in METHODS.items() if all(values.get(key) for key in own)]
    method = max(fitting, key=lambda label: len(METHODS[label]))
    objective = next((goal for setting, goal in FOR_GOAL.items() if setting in values), config.objective.objective)
    if objective not in GOALS.values():
        objective = None

    implied = METHODS[method] | {"objective": objective, "eval_fraction": HELD_OUT}
    rest = {key: value for key, value in values.items() if key not in implied or implied[key] != value}
    filled: Filled = {key: _shown(key, rest.get(key), folders) for key in (*IN_VIEW, *FOLDED)}
    return filled | {
        "goal": next(label for label, goal in GOALS.items() if goal == objective),
        "method": method,
        "hold_out": config.value("eval_fraction") == HELD_OUT,
        "num_train_epochs": config.training.num_train_epochs,
        "reward_funcs": values.get("reward_funcs", []),
        "name": name,
    }


def not_carried(config: RunConfig, filled: Filled, folders: Folders) -> list[str]:
    """Return the settings that the form could not take as they were, such as a sample prompt of several lines."""
    wanted = config.to_plain()
    given = to_config(filled).to_plain()
    names = [name for name in FIELDS if name not in ("output_dir", "objective")]
    return [name for name in names if folders.short(repr(wanted[name])) != folders.short(repr(given[name]))]


def is_for_goal(name: str, goal_label: str) -> bool:
    """Return whether a setting of `FOR_GOAL` belongs to the goal that is chosen."""
    return FOR_GOAL[name] == GOALS.get(goal_label)


def labels(filled: Filled) -> dict[str, str]:
    """Return the labels of the controls in view, less those whose setting comes from its folded field."""
    return {name: label for name, label in LABELS.items() if name in IN_VIEW or not _is_given(name, filled.get(name))}


def folded_settings(filled: Filled) -> list[str]:
    """Return the names of the folded settings that are filled in."""
    return [name for name in FOLDED if _is_given(name, filled.get(name))]


def choices(name: str) -> list[str]:
    """Return the values that a setting can take, if they are few."""
    if kind(name) is bool:
        return ["true", "false"]
    if kind(name) is not typing.Literal:
        return []
    annotation = FIELDS[name].type
    options = (annotation, *typing.get_args(annotation))  # it may be `Literal[...] | None`
    literal = next(option for option in options if typing.get_origin(option) is typing.Literal)
    return list(typing.get_args(literal))


def _with_goal(values: dict[str, Any], goal_label: str) -> dict[str, Any]:
    values = {name: value for name, value in values.items() if name not in FOR_GOAL or is_for_goal(name, goal_label)}
    for name in FOR_GOAL:
        if is_for_goal(name, goal_label) and name not in values:
            raise InputError(f"Fill in “{LABELS[name]}”.")
    objective = GOALS.get(goal_label)
    if objective and values.get("objective", objective) != objective:
        text = f"The objective is {values['objective']}: that field wins over “{GOAL_LABEL}”."
        notice("field_overruled", text, settings=["objective"])
    return {"objective": objective} | values


def _with_method(values: dict[str, Any], method: str) -> RunConfig:
    """Add the method's settings. They are in no field, so where another method would do, the error names it."""
    if not METHODS[method] and "lora_r" in values:
        notice("field_overruled", f"An adapter is trained: lora_r wins over “{METHOD_LABEL}”.", settings=["lora_r"])
    try:
        return _checked(METHODS[method] | values)
    except InputError as error:
        other = next((label for label, own in METHODS.items() if _is_accepted(own | values)), None)
        if other is None:
            raise
        remedy = f"{error.notice.remedy} Or choose “{other}” under “{METHOD_LABEL}”.".lstrip()
        raise InputError.from_notice(replace(error.notice, remedy=remedy)) from None


def _checked(values: dict[str, Any]) -> RunConfig:
    config = build_config(**values)
    combinations.check(config)
    return config


def _is_accepted(values: dict[str, Any]) -> bool:
    try:
        _checked(values)
    except InputError:
        return False
    return True


def _is_given(name: str, value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value not in (None, [], FIELDS[name].default)


def _is_verbatim(name: str, text: str) -> bool:
    """Return whether a field's text is taken as it is typed, with its spaces."""
    if name == "chat_template":
        return is_inline(text)
    return name in PARAGRAPHS


def _parsed(name: str, value: object) -> object:
    if not isinstance(value, str) or _is_verbatim(name, value):
        return value
    if name in ONE_A_LINE:
        return [line.strip() for line in value.splitlines() if line.strip()]
    return value.strip()


def _shown(name: str, value: object, folders: Folders) -> object:
    """Return a setting's plain value, or None for its default, as its control holds it."""
    default = FIELDS[name].default
    if isinstance(default, bool):
        return default if value is None else value
    if value is None:
        return ""
    if isinstance(value, list):
        separator = "\n" if name in ONE_A_LINE else ","
        return separator.join(str(_shown(name, entry, folders)) for entry in value)
    if not isinstance(value, str):
        return folders.short(json.dumps(value, ensure_ascii=False))
    if _is_verbatim(name, value):
        return value
    return folders.short(value)
