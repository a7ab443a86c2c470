"""The table of what combines. The refusals, `plan`, the page and docs/settings.md all read it.

`runs/facts.py` finds the facts that a model settles. Whether its sizes divide among the workers is judged in
`distributed/rules.py`.
"""

from dataclasses import fields

from truetune import notices
from truetune.config.groups.rewards import AGENT_OPTIONS, RewardSettings
from truetune.config.rules import (
    Excludes,
    Fact,
    IgnoredWith,
    IgnoredWithout,
    Known,
    Needs,
    Rule,
    SetsAside,
    TurnsOn,
    each,
)
from truetune.config.run_config import RunConfig
from truetune.core.schemes import SCHEMES
from truetune.errors import InputError
from truetune.notices import Notice
from truetune.objectives import OBJECTIVES

LORA_OPTIONS = (
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "modules_to_save",
    "use_dora",
    "use_rslora",
    "loraplus_lr_ratio",
)
FOUR_BIT_OPTIONS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
_QUANTIZED = ("load_in_4bit", "load_in_8bit")
_QAT = tuple(f"qat={name}" for name in SCHEMES)
_CHOSEN_WEIGHTS = ("trainable_layers", "trainable_parameters")
_PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")
_TOOL_OPTIONS = ("max_tool_calling_iterations", "tool_timeout", "max_running_tools")
_AGENTS = ("agent", "agent_command")
_REWARDS = ("reward_funcs", "environment_factory", *_AGENTS)
_REWARD_OPTIONS = tuple(field.name for field in fields(RewardSettings) if field.name not in _REWARDS)
_EVALUATION = ("eval_steps", "eval_on_start", "load_best_model_at_end", "early_stopping_patience")
_DIVIDED = ("tensor_parallel_size", "pipeline_parallel_size")
_CANNOT_SAMPLE = (*_DIVIDED, "context_parallel_size")
_COMPARING = tuple(f"objective={name}" for name, objective in OBJECTIVES.items() if objective.compares)
_CLASSIFYING = tuple(f"objective={name}" for name, objective in OBJECTIVES.items() if objective.classifier)
_WITH_REFERENCE = tuple(f"objective={name}" for name, each in OBJECTIVES.items() if each.frozen_setting == "ref_model")
_NOT_ON_TEXT = tuple(f"objective={name}" for name, objective in OBJECTIVES.items() if not objective.continues_text)
_GRPO = "objective=grpo"
_VLLM = "vllm_server_base_url"
_ALONE_OR_FSDP = "Use `nproc` alone, or with `fsdp`."
_SET_EVAL_DATA = "Set `eval_data` or `eval_fraction`."

# These hold for every command, and are applied as the settings are read.
SETTING_RULES: tuple[Rule, ...] = (
    TurnsOn("expert_parallel_size", "fsdp", "it shards the weights outside the experts"),
    TurnsOn("fsdp_cpu_offload", "fsdp", "what is offloaded is its shards"),
    TurnsOn("fsdp_shard_size", "fsdp", "it is the size of FSDP2's groups"),
    Needs(LORA_OPTIONS, "lora_r", unless=_QUANTIZED),
    Needs(FOUR_BIT_OPTIONS, "load_in_4bit"),
    Needs("spread_trainable_layers", "trainable_layers"),
    Needs("batch_tokens_per_device", "batch_tokens"),
    Needs("stream_buffer", "streaming"),
    Needs("push_to_hub", "hub_model_id"),
    Needs("sample_steps", "sample_prompts"),
    Needs("eaft_alpha", "loss_type=eaft"),
    Needs("reward_weights", "reward_funcs"),
    Needs("vllm_server_timeout", "vllm_server_base_url"),
    Needs(AGENT_OPTIONS, _AGENTS),
    Needs(_REWARD_OPTIONS, _REWARDS, unless="reward_weights"),
    Needs(_TOOL_OPTIONS, ("tools", "environment_factory"), when="reward_funcs"),
    Excludes("agent", "agent_command"),
    Excludes(
        ("tools", "environment_factory", *_TOOL_OPTIONS),
        _AGENTS,
        "an agent runs its own tools",
    ),
    Excludes("load_in_4bit", "load_in_8bit"),
    Excludes("batch_size", _PER_DEVICE),
    Excludes("batch_tokens", ("batch_size", *_PER_DEVICE)),
    Excludes(("eval_data", "split"), "eval_fraction"),
    Excludes("streaming", ("eval_fraction", *_REWARDS, "lmbda", "deduplicate")),
    Excludes("streaming", "teacher_top_k", unless="teacher_base_url"),
    Excludes("router_bias_update_rate", "lora_r"),
    Excludes(_CHOSEN_WEIGHTS, ("lora_r", "router_bias_update_rate", "from_scratch")),
    Excludes("from_scratch", ("lora_r", *_QUANTIZED)),
    Excludes("num_train_epochs=0", "max_steps", "the one only evaluates, and the other asks for training"),
    Excludes(
        ("checkpointed_layers", "offload_checkpoints"),
        "gradient_checkpointing=false",
        "they need gradient_checkpointing",
    ),
    Excludes(
        "optim=adamw_kahan",
        ("precision=fp32", "precision=fp16", "precision=fp8", "lora_r"),
        "it trains all weights in bf16",
    ),
    Excludes(
        "optim=adafactor",
        ("fsdp", "tensor_parallel_size", "deepspeed"),
        "it needs whole matrices",
        "Use `optim=adamw`.",
    ),
    Excludes(
        "teacher_top_k",
        "lmbda",
        "it scores the data before training, so it cannot score lmbda's samples",
        unless="teacher_base_url",
    ),
    Excludes("teacher_base_url", ("teacher_model", "teacher_quantization"), "the server has the teacher"),
)

# These hold for a command that loads the model, and are applied before it does.
RUN_RULES: tuple[Rule, ...] = (
    Excludes("deepspeed", "fsdp", "both shard the model", unless="expert_parallel_size"),
    SetsAside((*_DIVIDED, "context_parallel_size", "expert_parallel_size"), "deepspeed", "it runs ZeRO alone"),
    SetsAside((*_QUANTIZED, Fact.STORED_QUANTIZED), "deepspeed", "its engine takes no quantised weights"),
    SetsAside((*_QAT, "optim=muon", "precision=fp8"), "deepspeed", "its engine cuts matrices up"),
    SetsAside(("optim=adamw_kahan", "router_bias_update_rate"), "deepspeed", "its engine makes the update itself"),
    SetsAside(Fact.IMAGES, "deepspeed", "its engine runs no vision tower"),
    SetsAside("lmbda", "deepspeed", "its engine cannot sample"),
    SetsAside(_REWARDS, "deepspeed", "its engine cannot sample", unless=_VLLM),
    Excludes(Fact.SAMPLING, "deepspeed", "its engine cannot sample", _ALONE_OR_FSDP, when=Fact.TRAINING),
    Excludes(_DIVIDED, Fact.MULTIMODAL, "it divides models of text alone", "Use `fsdp`, which shards any model."),
    Needs(
        "expert_parallel_size", Fact.STACKED_EXPERTS, "they are what it divides", "Use `fsdp`, which shards any model."
    ),
    Excludes("expert_parallel_size", _DIVIDED, "experts are divided among FSDP2's ranks"),
    Excludes("context_parallel_size", ("packing=false", "fixed_shapes"), "it divides packed batches of any size"),
    Excludes((*_QUANTIZED, Fact.STORED_QUANTIZED), _DIVIDED, "only FSDP2 divides quantised weights", _ALONE_OR_FSDP),
    Excludes(
        _QAT, (*_QUANTIZED, "precision=fp8"), "the weights would be rounded twice", "Leave one out, or set `qat=off`."
    ),
    Excludes(_QAT, ("use_dora", "lora_dropout"), "it rounds the weight with the adapter merged in", when=Fact.TRAINING),
    Excludes(_QAT, "tensor_parallel_size", "it rounds whole matrices", _ALONE_OR_FSDP),
    Excludes(_QAT, Fact.STACKED_EXPERTS, "it cannot round them", "Leave `qat` out, and export with `quantize`."),
    Excludes(_QAT, Fact.DORA_ADAPTER, "it rounds plain LoRA only", "Set `qat=off`.", unless=Fact.TRAINING),
    Excludes(_QAT, Fact.STAYS_QUANTIZED, "it needs the original weights", "Name the original in `model`."),
    Excludes(_QAT, "vllm_server_base_url", "the server would sample from weights that are not rounded"),
    Excludes(
        "precision=fp8",
        (*_QUANTIZED, "tensor_parallel_size"),
        "it scales whole 16-bit matrices",
        "Use `precision=bf16`.",
    ),
    Excludes(
        "precision=fp8",
        _WITH_REFERENCE,
        "its rounding would be taken for a change from the reference model",
        "Use `precision=bf16`.",
    ),
    Excludes(("use_dora", Fact.DORA_ADAPTER), "tensor_parallel_size", "it needs whole matrices", "Use `fsdp`."),
    Excludes(
        "use_dora",
        Fact.ADAPTED_EXPERTS,
        "peft's format has no DoRA for them",
        "Leave `use_dora` out, or the experts' layers out of `lora_target_modules`.",
        when=Fact.TRAINING,
    ),
    TurnsOn(
        (*_QUANTIZED, Fact.STAYS_QUANTIZED),
        "lora_r",
        "only an adapter can be trained on quantised weights",
        when=Fact.TRAINING,
        unless=_CHOSEN_WEIGHTS,
    ),
    Excludes(
        _CHOSEN_WEIGHTS,
        (*_QUANTIZED, Fact.STAYS_QUANTIZED),
        "quantised weights cannot be trained",
        "Train an adapter, with `lora_r=16`, or weights that are not quantised.",
        when=Fact.TRAINING,
    ),
    Needs("router_bias_update_rate", Fact.ROUTER_BIAS, remedy="Leave it out.", when=Fact.TRAINING),
    Needs(
        "router_aux_loss_coef", Fact.ROUTERS, "a dense model has no balance loss", "Leave it out.", when=Fact.TRAINING
    ),
    Excludes(Fact.TOKEN_FILES, _NOT_ON_TEXT, "they hold plain text", "Leave `objective` out, or give rows as `data`."),
    Needs("streaming", "max_steps", "a stream has no known length", "Set `max_steps`.", when=Fact.TRAINING),
    Needs(_EVALUATION, Fact.HELD_OUT, "it acts at evaluations", _SET_EVAL_DATA, when=Fact.TRAINING),
    Excludes(
        Fact.IMAGES,
        ("context_parallel_size", "expert_parallel_size"),
        "the vision tower does not run in that layout",
        _ALONE_OR_FSDP,
    ),
    Excludes(Fact.IMAGES, ("vllm_server_base_url", "teacher_base_url"), "they are not sent to a server"),
    Excludes(Fact.IMAGES, _CLASSIFYING, "a reward model is trained on text alone", "Give rows with no images."),
    Excludes(_VLLM, ("use_dora", "modules_to_save"), "vLLM loads only plain LoRA", when=Fact.TRAINING),
    Excludes(
        _VLLM,
        Fact.NEW_ROWS,
        "a vLLM server's embedding cannot grow",
        "Train the new tokens first, and start both the server and this run from that run's export.",
    ),
    Excludes(
        _VLLM,
        Fact.EXTENDED_ADAPTER,
        "vLLM loads only plain LoRA",
        "Merge it with truetune export, and start both the server and this run from the export.",
    ),
    Excludes(
        _VLLM, Fact.ADAPTED_HEAD, "vLLM would sample without it", "Leave that layer out of `lora_target_modules`."
    ),
    Excludes(
        "teacher_base_url",
        "temperature",
        "a server's log-probs are at temperature 1",
        when="objective=distill",
        unless="temperature=1",
    ),
    Excludes(Fact.SAMPLING, _CANNOT_SAMPLE, "the model cannot sample in that layout", _ALONE_OR_FSDP),
    Excludes("lmbda", _CANNOT_SAMPLE, "the student cannot sample in that layout", _ALONE_OR_FSDP, when=Fact.TRAINING),
    Excludes(
        _REWARDS,
        _CANNOT_SAMPLE,
        "the model cannot sample its own answers in that layout",
        "Use `fsdp`, or set `vllm_server_base_url`.",
        unless="vllm_server_base_url",
    ),
    Excludes(_REWARDS, _CLASSIFYING, "rewards score answers, and a reward model writes none"),
    Needs(
        _REWARDS,
        Fact.HELD_OUT,
        "outside grpo, rewards only score evaluations",
        _SET_EVAL_DATA,
        when=Fact.TRAINING,
        unless=_GRPO,
    ),
    Excludes("eval_tasks", _CLASSIFYING, "tasks score a model's tokens, and a reward model predicts none"),
    Excludes("train_on=all", "objective=classify", "it learns the label alone"),
    Excludes("from_scratch", _CLASSIFYING, "a reward model starts from a language model"),
    Excludes("train_on=all", _COMPARING, "it compares answers only"),
    Needs(
        "objective=distill",
        "teacher_model",
        "the model to learn from",
        "Set `teacher_model` or `teacher_base_url`.",
        unless="teacher_base_url",
    ),
    Excludes("temperature=0", "objective=distill", "it divides both models' logits", "Set `temperature` above 0."),
    Excludes(
        "num_generations=1",
        _GRPO,
        "it compares a prompt's completions",
        "Set `num_generations` to at least 2.",
        when=Fact.TRAINING,
    ),
    Excludes(
        ("temperature=0", "top_k=1"),
        _GRPO,
        "it needs completions that differ",
        "Set `temperature` above 0, and `top_k` to another value than 1.",
        when=Fact.TRAINING,
    ),
    Needs("ref_model", "beta", when=(_GRPO, Fact.TRAINING)),
    Excludes(("train_on", "split"), _GRPO, "it trains the tokens that the model samples", when=Fact.TRAINING),
    Excludes("batch_tokens", _GRPO, "its tokens are yet to be sampled", "Use `batch_size`.", when=Fact.TRAINING),
    IgnoredWithout(
        "eval_max_batches", (Fact.HELD_OUT, Fact.TEST_DATA, "eval_tasks"), "there is no data to evaluate on"
    ),
    IgnoredWithout("hub_private_repo", "push_to_hub", "nothing is uploaded without push_to_hub"),
    IgnoredWith("output_prefix", Fact.TRAINING, "it is for truetune tokenize, and a run writes to output_dir"),
    IgnoredWith(("adam_beta1", "adam_epsilon"), "optim=adafactor", "optim is adafactor"),
)

TABLE = (*SETTING_RULES, *RUN_RULES)


def _apply(rules: tuple[Rule, ...], kinds: tuple[type[Rule], ...], config: RunConfig, known: Known) -> list[Notice]:
    known = {Fact.TRAINING: config.trains, **known}
    found = [rule.apply(config, known) for rule in rules if isinstance(rule, kinds)]
    return [notice for notice in found if notice is not None]


def switches_needed(config: RunConfig) -> dict[str, Notice]:
    """Return the switches that other settings turn on, each with the notice that says so."""
    return {notice.settings[0]: notice for notice in _apply(SETTING_RULES, (TurnsOn,), config, {})}


def needs_adapter(config: RunConfig, known: Known) -> Notice | None:
    """Return the notice that turns `lora_r` on, if this model can be trained in no other way."""
    return next(iter(_apply(RUN_RULES, (TurnsOn,), config, known)), None)


def why_set_aside(config: RunConfig, known: Known) -> Notice | None:
    """Return why DeepSpeed's engine cannot take this run, or None if it can or is not asked for."""
    return next(iter(_apply(RUN_RULES, (SetsAside,), config, known)), None)


def conflicts(config: RunConfig) -> list[Notice]:
    """Return the pairs of settings that exclude each other, whatever else is set."""
    return _apply(SETTING_RULES, (Excludes,), config, {})


def problems(config: RunConfig) -> list[Notice]:
    """Return all that every command refuses in these settings."""
    return _apply(SETTING_RULES, (Needs, Excludes), config, {})


def refusal(config: RunConfig, known: Known | None = None) -> Notice | None:
    """Return why a run with these settings cannot start, or None if what is `known` so far allows it."""
    return next(iter(_apply(TABLE, (Needs, Excludes), config, known or {})), None)


def check(config: RunConfig, known: Known | None = None) -> None:
    """Raise the `refusal`, if there is one, as an `InputError`."""
    reason = refusal(config, known)
    if reason:
        raise InputError.from_notice(reason)


def why_not(fact: Fact, config: RunConfig) -> Notice | None:
    """Return why these settings rule out `fact`, such as sampling or images, or None if they allow it."""
    rules = tuple(rule for rule in TABLE if fact in each(rule.subjects))
    return next(iter(_apply(rules, (Needs, Excludes), config, {fact: True})), None)


def say_ignored(config: RunConfig, known: Known) -> None:
    """Name the settings that have no effect on this run."""
    for notice in _apply(RUN_RULES, (IgnoredWith, IgnoredWithout), config, known):
        notices.send(notice)
