"""An OpenAI fine-tuning job, as it was requested or as the API gave it back: supervised, DPO or reinforcement."""

from collections.abc import Mapping
from pathlib import Path

from truetune.config.dialects.translation import Dialect, Raw, Rule, Translation, ignored, keys, nested

_OBJECTIVES = {"supervised": "sft", "dpo": "dpo", "reinforcement": "grpo"}
_MODEL_GRADERS = ("score_model", "label_model")
_OF_A_FINISHED_JOB = (
    "id object created_at finished_at estimated_finish status error fine_tuned_model organization_id result_files "
    "trained_tokens metadata user_provided_suffix usage_metrics shared_with_openai eval_id internal_worker_backend"
)


def _model(translation: Translation, name: str) -> None:
    if "/" in name or Path(name).is_dir():  # other services take the same job, for open models
        translation.set("model", name)
    elif "model" not in translation.fixed:
        translation.note(f"the weights of {name} are not public, so model is left open. Set it to an open model")


def _uploaded(setting: str) -> Rule:
    """A job names its data by an upload's id. A download of it is found under that name."""

    def rule(translation: Translation, name: str) -> None:
        if setting in translation.fixed or (setting == "eval_data" and "eval_fraction" in translation.fixed):
            return
        files = [folder / file for folder in (Path(), translation.folder) for file in (name, f"{name}.jsonl")]
        found = next(filter(Path.is_file, files), None)
        if found:
            translation.set(setting, str(found))
        else:
            translation.note(f"there is no file {name} here, so {setting} is left open. Set it to your copy")

    return rule


def _unless_auto(setting: str) -> Rule:
    def rule(translation: Translation, value: Raw) -> None:
        if value == "auto":
            translation.note(f"auto is truetune's default for {setting}")
        else:
            translation.set(setting, value)

    return rule


def _not_carried_over(why: str) -> Rule:
    def rule(translation: Translation, value: Raw) -> None:
        if value in ("auto", "default"):
            ignored(translation, value)
        else:
            translation.note(why)

    return rule


def _grader(translation: Translation, grader: Mapping[str, Raw]) -> None:
    if "reward_funcs" in translation.fixed:
        return
    if translation.file.suffix.lower() != ".json":
        translation.refuse("a job with a grader must be a .json file, since reward_funcs will name it")
        return
    translation.set("reward_funcs", [translation.file])
    translation.note(f"reward_funcs reads it from {translation.file}, so keep that file")
    parts = [grader, *grader.get("graders", {}).values()]
    needs_judge = any(part.get("type") in _MODEL_GRADERS for part in parts)
    if needs_judge and not translation.has("judge_model", "judge_base_url"):
        translation.note("it asks a model, and none is assumed. Set judge_model, or judge_base_url")


def _method(translation: Translation, method: Mapping[str, Raw]) -> None:
    kind = method.get("type")
    if kind not in _OBJECTIVES:
        translation.refuse(f"its type is {kind!r:.40}, and not one of {', '.join(_OBJECTIVES)}")
        return
    translation.set("objective", _OBJECTIVES[kind])
    own = method.get(kind) or {}
    if kind == "reinforcement" and not own.get("grader"):
        translation.refuse("a reinforcement job needs a grader", setting="reward_funcs")
    translation.section(f"method.{kind}", own, _METHOD)


def _integrations(translation: Translation, integrations: list[Mapping[str, Raw]]) -> None:
    for entry in integrations:
        translation.set("report_to", entry["type"])
        translation.note(f"set WANDB_PROJECT to {entry['wandb']['project']} in the environment")


def _finish(translation: Translation) -> None:
    if not translation.has("objective"):
        translation.set("objective", _OBJECTIVES["supervised"])
    if not translation.has("eval_data", "eval_fraction"):
        translation.drop("eval_steps")


_HYPERPARAMETERS: dict[str, Rule] = {
    "n_epochs": _unless_auto("num_train_epochs"),
    "batch_size": _unless_auto("batch_size"),
    "beta": _unless_auto("beta"),
    "eval_interval": _unless_auto("eval_steps"),
    "learning_rate_multiplier": _not_carried_over(
        "it scales a rate that OpenAI does not publish, so learning_rate keeps truetune's default"
    ),
    "compute_multiplier": _not_carried_over("it is not used. More num_generations explore more"),
    "eval_samples": _not_carried_over("it is not used. An evaluation writes one greedy answer to each prompt"),
    "reasoning_effort": _not_carried_over("it is not used. See max_completion_length and chat_template_kwargs"),
}
_METHOD: dict[str, Rule] = {
    "hyperparameters": nested(_HYPERPARAMETERS),
    "grader": _grader,
    "response_format": _not_carried_over("answers are not held to it, so the prompts must ask for that JSON"),
}
TABLE: dict[str, Rule] = {
    "model": _model,
    "training_file": _uploaded("data"),
    "validation_file": _uploaded("eval_data"),
    "method": _method,
    "hyperparameters": nested(_HYPERPARAMETERS),
    "suffix": "run_name",
    "integrations": _integrations,
    **keys(ignored, _OF_A_FINISHED_JOB),
}
DIALECT = Dialect("OpenAI's fine-tuning", TABLE, (_finish,))
