"""The settings as keywords, for type checkers. `python -m truetune.config.manual` writes this file."""

# fmt: off
# ruff: noqa: E501

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypedDict

from truetune.config.sources import Source


class Loaded(Protocol):
    """A model or a tokenizer that is in memory."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any: ...


LocalPath = str | PathLike[str]
Data = LocalPath | Source | Iterable[Any]
Function = LocalPath | Callable[..., Any] | Mapping[str, Callable[..., Any]]


class SettingKeywords(TypedDict, total=False):
    """Every setting, under each of its names."""

    model: LocalPath | Loaded | None
    """Hub id, folder or earlier run."""
    model_name_or_path: LocalPath | Loaded | None
    """Another name for `model`."""
    model_id: LocalPath | Loaded | None
    """Another name for `model`."""
    base_model: LocalPath | Loaded | None
    """Another name for `model`."""
    model_revision: str | None
    """Branch, tag or commit of a Hub model."""
    tokenizer: LocalPath | Loaded | None
    """Hub id, folder, vocab.json beside merges.txt, or a SentencePiece model."""
    tokenizer_name: LocalPath | Loaded | None
    """Another name for `tokenizer`."""
    new_tokens: Sequence[str] | str | None
    """Tokens to add to the vocabulary. Their rows are trained and saved."""
    special_tokens: Mapping[str, str] | str | None
    """Other tokens for these roles, as in `eos_token=</s>`. Each is in the vocabulary, or in `new_tokens`."""
    trust_remote_code: bool | None
    """Run code that comes with the model, or that a run's folder names."""
    from_scratch: bool | None
    """New weights for `model`: a Hub id, a config file, `gpt2` or `llama`."""
    num_hidden_layers: int | None
    """Layers of a new model. A checkpoint must have the sizes that are given."""
    hidden_size: int | None
    """Width of a new model."""
    intermediate_size: int | None
    """MLP width of a new model."""
    num_attention_heads: int | None
    """Attention heads of a new model."""
    model_config: Mapping[str, Any] | str | None
    """Values to set in the model's config."""
    qat: Literal["w4a16", "w8a8", "fp8", "nvfp4", "off"] | None
    """Train under the rounding of this `--quantize` scheme. A calibrated export can keep more."""
    data: Data | None
    """File, folder, glob, Hub dataset, `save_to_disk` folder or Megatron prefix; or a list of them."""
    dataset: Data | None
    """Another name for `data`."""
    dataset_name: Data | None
    """Another name for `data`."""
    train_file: Data | None
    """Another name for `data`."""
    data_path: Data | None
    """Another name for `data`."""
    eval_data: Data | None
    """Data to evaluate on."""
    eval_dataset: Data | None
    """Another name for `eval_data`."""
    validation_file: Data | None
    """Another name for `eval_data`."""
    eval_fraction: float | None
    """Share of `data` held out for evaluation; above 1, a number of examples."""
    val_set_size: float | None
    """Another name for `eval_fraction`."""
    split: Sequence[float] | str | None
    """Train, validation and test shares of Megatron files, as in `969,30,1`."""
    dataset_config: str | None
    """Config of a Hub dataset."""
    dataset_config_name: str | None
    """Another name for `dataset_config`."""
    dataset_split: str | None
    """Split of a Hub dataset or `save_to_disk` folder, or a slice: `train[:10%]`."""
    dataset_revision: str | None
    """Branch, tag or commit of a Hub dataset."""
    max_samples: int | None
    """Read only the first so many rows of each source of `data`."""
    streaming: bool | None
    """Read and tokenize `data` as the run goes, with no download. Needs `max_steps`."""
    stream_buffer: int | None
    """Rows of a stream that are shuffled together."""
    columns: Mapping[str, str] | str | None
    """Which column plays each part, as in `prompt=q,completion=a`."""
    prompt_format: str | None
    """Makes the prompt from columns, as in `{context} Question: {question}`."""
    system_prompt: str | None
    """The system message of each chat that has none. An empty one gives none."""
    drop_system_message: bool | None
    """Leave out each chat's own system message."""
    chat_template: LocalPath | None
    """A Jinja file, `chatml`, `plain` or `raw`."""
    chat_template_kwargs: Mapping[str, Any] | str | None
    """The template's variables, as in `enable_thinking=true`."""
    template_date: str | None
    """The date that a chat template prints."""
    train_on: Literal["answers", "last", "all", "completions"] | None
    """All answers, the last answer, or every token. `completions` is `all` for `messages` rows only, as in TRL."""
    processor_kwargs: Mapping[str, Any] | str | None
    """Settings of the model's image processor, as in `max_pixels=200704`."""
    max_length: int | None
    """Longest sequence, in tokens."""
    max_seq_length: int | None
    """Another name for `max_length`."""
    seq_length: int | None
    """Another name for `max_length`."""
    block_size: int | None
    """Another name for `max_length`."""
    cutoff_len: int | None
    """Another name for `max_length`."""
    sequence_len: int | None
    """Another name for `max_length`."""
    too_long: Literal["truncate", "drop", "error"] | None
    """What happens to a longer row."""
    min_length: int | None
    """Drop rows of fewer tokens."""
    min_sample_len: int | None
    """Another name for `min_length`."""
    deduplicate: bool | None
    """Drop rows of `data` that repeat an earlier one's tokens."""
    dataset_exact_deduplication: bool | None
    """Another name for `deduplicate`."""
    bad_rows: Literal["error", "skip"] | None
    """Stop at a malformed row, or skip and list it."""
    document_attention: bool | None
    """In pre-training, a token attends within its own document only."""
    output_prefix: LocalPath | None
    """Where `truetune tokenize` writes its .bin and .idx."""
    lora_r: int | None
    """LoRA rank. Without it, all weights are trained."""
    lora_rank: int | None
    """Another name for `lora_r`."""
    lora_alpha: float | None
    """LoRA's scale is `lora_alpha / lora_r`."""
    lora_dropout: float | None
    """Dropout on the adapter's input. Off for preference objectives."""
    lora_target_modules: Sequence[str] | str | None
    """Modules that get an adapter: names, regular expressions, or `peft-default`."""
    modules_to_save: Sequence[str] | str | None
    """Modules trained whole beside the adapter."""
    lora_modules_to_save: Sequence[str] | str | None
    """Another name for `modules_to_save`."""
    trainable_layers: int | None
    """Without LoRA, train only the last so many layers; if negative, the first."""
    spread_trainable_layers: bool | None
    """`trainable_layers` are evenly spaced, as LLaMA Pro's new ones."""
    trainable_parameters: Sequence[str] | str | None
    """Without LoRA, train only the weights whose names hold one of these regular expressions."""
    freeze_vision_tower: bool | None
    """Leave the vision tower and its projector as they are."""
    use_dora: bool | None
    """DoRA: learn each weight's length apart from its direction."""
    use_rslora: bool | None
    """rsLoRA: scale by `lora_alpha / sqrt(lora_r)`."""
    loraplus_lr_ratio: float | None
    """LoRA+: the B matrices' learning rate over `learning_rate`."""
    load_in_4bit: bool | None
    """QLoRA: keep the frozen weights in 4 bits."""
    load_in_8bit: bool | None
    """Keep the frozen weights in 8 bits."""
    quantize_experts: bool | None
    """Quantise a mixture's stacked experts too."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None
    """The 4-bit code."""
    bnb_4bit_use_double_quant: bool | None
    """Quantise the 4-bit scales too."""
    objective: Literal["pretrain", "sft", "classify", "dpo", "ipo", "simpo", "orpo", "kto", "grpo", "reward", "distill"] | None
    """What is learned."""
    router_aux_loss_coef: float | None
    """Weight of the experts' balance loss."""
    router_bias_update_rate: float | None
    """Step of the bias that balances DeepSeek's and GLM's experts."""
    loss_type: str | Sequence[str] | None
    """SFT: `dft` weighs a token by its probability, and `eaft` by its entropy. GRPO: the loss, as TRL names it. DPO's
    names, such as `sigmoid` and `ipo`, choose that objective."""
    eaft_alpha: float | None
    """EAFT: the power of a token's weight."""
    beta: float | None
    """Strength of a preference loss. GRPO: weight of the KL term. Distillation: 0 is forward KL, 1 is reverse KL, and
    between them is their mixture."""
    sft_weight: float | None
    """Weight of an SFT term on the chosen answer."""
    rpo_alpha: float | None
    """Another name for `sft_weight`."""
    ref_model: LocalPath | Loaded | None
    """The reference model."""
    label_smoothing: float | None
    """DPO: the share of pairs taken to be labelled the wrong way round."""
    simpo_gamma: float | None
    """SimPO's target margin."""
    desirable_weight: float | None
    """KTO: weight of a desirable row."""
    undesirable_weight: float | None
    """KTO: weight of an undesirable row."""
    epsilon: float | None
    """GRPO: how far below 1 a ratio is clipped."""
    epsilon_high: float | None
    """GRPO: how far above 1 a ratio is clipped. For `cispo`, the ratio's cap."""
    scale_rewards: Literal["group", "batch", "none"] | bool | None
    """GRPO: whose standard deviation divides an advantage."""
    importance_sampling_level: Literal["token", "sequence"] | None
    """GRPO: a ratio for each token, or for each completion, as in GSPO."""
    num_iterations: int | None
    """GRPO: steps on each batch of rollouts."""
    mask_truncated_completions: bool | None
    """GRPO: leave cut completions out of the loss."""
    max_resample_times: int | None
    """GRPO: rounds of fresh prompts in place of groups with equal rewards."""
    max_staleness: int | None
    """GRPO: how many updates old a rollout's weights may be. Above 0, later batches run while one trains."""
    center_rewards_coefficient: float | None
    """Reward models: weight of a term that centres the scores on 0."""
    teacher_model: LocalPath | Loaded | None
    """The model to distil."""
    teacher_model_name_or_path: LocalPath | Loaded | None
    """Another name for `teacher_model`."""
    teacher_base_url: str | None
    """Distil the model that vLLM or `truetune serve` has at this address."""
    teacher_quantization: Literal["4bit", "8bit"] | None
    """Keep the teacher's weights quantised."""
    teacher_top_k: int | None
    """Store the teacher's k likeliest tokens before training, and do not keep it in memory. A served teacher is asked
    for that many at each step."""
    lmbda: float | None
    """Distillation: the share of answers that the student samples."""
    reward_funcs: Function | Sequence[Function] | None
    """What scores an answer: `FILE.py:NAME`, `MODULE:NAME`, `judge:RUBRIC_FILE`, an OpenAI grader's `.json`, or the
    built-in `exact_match`, `math`, `json`, `regex:PATTERN`."""
    reward_weights: Sequence[float] | str | None
    """The weight of each of `reward_funcs`."""
    reward_timeout: float | None
    """Seconds that a reward function has for a batch."""
    judge_model: str | None
    """The judge: a model to load, or its name at `judge_base_url`."""
    judge_base_url: str | None
    """The judge's OpenAI-compatible endpoint. A key goes in `JUDGE_API_KEY`."""
    tools: Function | Sequence[Function] | None
    """Functions that the model can call, as `FILE.py:NAME` or `MODULE:NAME`."""
    environment_factory: Function | Sequence[Function] | None
    """Makes an object for each rollout, whose public methods are tools, or is a dict of such factories."""
    max_tool_calling_iterations: int | None
    """Rounds of tool calls in a rollout."""
    tool_timeout: float | None
    """Seconds that a tool call has."""
    max_running_tools: int | None
    """Sync tools that each worker runs at once. Above 1, they run in threads, and so must be thread-safe."""
    agent: Function | Sequence[Function] | None
    """A function that does a row's task through OpenAI's API, as `FILE.py:NAME` or `MODULE:NAME`. It gets those of
    `row`, `base_url`, `api_key` and `model` that it takes, and returns a reward, or a string to score."""
    agent_command: str | Sequence[str] | None
    """The same as a program: the row is JSON on stdin, OPENAI_BASE_URL and OPENAI_API_KEY are set, and the result is
    JSON on stdout's last line."""
    agent_timeout: float | None
    """Seconds that an agent has for a rollout, besides its waits for the model."""
    max_agent_calls: int | None
    """Completions that an agent may ask for in a rollout."""
    max_agent_failures: float | None
    """The share of a batch's rollouts whose agent may fail before the run ends."""
    max_running_agents: int | None
    """Agents that each worker runs at once."""
    vllm_server_base_url: Sequence[str] | str | None
    """Sample from the vLLM servers at these addresses."""
    vllm_server_timeout: float | None
    """Seconds that the server has for a request."""
    rollouts_log_mb: int | None
    """Size of rollouts.jsonl, in MB, beyond which old steps go."""
    batch_size: int | None
    """Examples a step, over all devices."""
    batch_tokens: int | None
    """Tokens a step, in whole examples, in place of `batch_size`."""
    batch_tokens_per_device: bool | None
    """`batch_tokens` is for each device, as in other trainers' packing."""
    per_device_train_batch_size: int | None
    """Another way to give `batch_size`."""
    gradient_accumulation_steps: int | None
    """Multiplies `per_device_train_batch_size`."""
    num_train_epochs: float | None
    """Passes over the data. 0 only evaluates."""
    epochs: float | None
    """Another name for `num_train_epochs`."""
    num_epochs: float | None
    """Another name for `num_train_epochs`."""
    max_steps: int | None
    """Steps to train, in place of `num_train_epochs`."""
    seed: int | None
    """Fixes the data's order, new weights and dropout."""
    shuffle: bool | None
    """A new order for each epoch."""
    learning_rate: float | None
    """Peak learning rate."""
    lr: float | None
    """Another name for `learning_rate`."""
    lr_scheduler_type: Literal["linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt", "exponential", "warmup_stable_decay"] | None
    """The learning rate's schedule."""
    lr_scheduler: Literal["linear", "cosine", "cosine_with_min_lr", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt", "exponential", "warmup_stable_decay"] | None
    """Another name for `lr_scheduler_type`."""
    warmup_steps: float | None
    """Warm-up steps; below 1, a share of all steps."""
    warmup_ratio: float | None
    """Another name for `warmup_steps`."""
    min_lr_ratio: float | None
    """The schedule's floor, as a share of the peak."""
    min_lr_rate: float | None
    """Another name for `min_lr_ratio`."""
    decay_steps: float | None
    """Length of `warmup_stable_decay`'s last phase; below 1, a share of all steps."""
    optim: Literal["adamw", "adamw_torch", "adamw_torch_fused", "adamw_kahan", "adafactor", "muon", "sgd", "paged_adamw_32bit", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"] | None
    """The optimizer."""
    optimizer: Literal["adamw", "adamw_torch", "adamw_torch_fused", "adamw_kahan", "adafactor", "muon", "sgd", "paged_adamw_32bit", "adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"] | None
    """Another name for `optim`."""
    weight_decay: float | None
    """Not applied to norms and biases."""
    adam_beta1: float | None
    """Adam's first-moment decay."""
    adam_beta2: float | None
    """Adam's second-moment decay."""
    adam_epsilon: float | None
    """Adam's epsilon."""
    neftune_noise_alpha: float | None
    """NEFTune: the size of the noise that is added to the embeddings."""
    max_grad_norm: float | None
    """Gradients are clipped to this norm. 0 turns clipping off."""
    precision: Literal["fp32", "bf16", "fp16", "fp8"] | None
    """Also `--bf16`, `--fp16`. Trained weights are kept in fp32. `fp8` is bf16 with FP8 linear layers."""
    eval_steps: float | None
    """Steps between evaluations; below 1, a share of all steps."""
    eval_on_start: bool | None
    """Also evaluate before the first step."""
    eval_max_batches: int | None
    """Evaluate on at most this many times `batch_size` examples."""
    eval_tasks: Sequence[str] | str | None
    """lm-evaluation-harness tasks, by name or YAML file, to score before and after training."""
    load_best_model_at_end: bool | None
    """The result is the checkpoint with the lowest `eval_loss`, or GRPO's best reward."""
    early_stopping_patience: int | None
    """Stop after this many evaluations with no new best."""
    sample_prompts: Sequence[str] | str | None
    """Prompts that the model continues during the run."""
    sample_steps: int | None
    """Steps between samples."""
    sample_max_new_tokens: int | None
    """Length of a sample."""
    num_generations: int | None
    """Completions of each prompt."""
    max_completion_length: int | None
    """Longest completion, in tokens."""
    max_new_tokens: int | None
    """Another name for `max_completion_length`."""
    temperature: float | None
    """0 takes the likeliest token."""
    top_p: float | None
    """Sample among the likeliest tokens, up to this share."""
    top_k: int | None
    """Sample among this many tokens. 0 is all."""
    max_num_seqs: int | None
    """Completions that a device writes at once."""
    output_file: LocalPath | None
    """Where `truetune generate` writes its lines."""
    micro_batch_tokens: int | None
    """Tokens a forward pass. A longer example runs alone."""
    gradient_checkpointing: bool | None
    """Recompute activations to save memory."""
    activation_checkpointing: bool | None
    """Another name for `gradient_checkpointing`."""
    checkpointed_layers: int | None
    """Layers that are checkpointed."""
    offload_checkpoints: bool | None
    """Keep the checkpointed layers' inputs in host memory."""
    mlp_tile_tokens: int | None
    """Run the MLP on this many tokens at a time. 0 runs it whole."""
    packing: bool | None
    """`false` forces the padded layout."""
    fast_paths: bool | None
    """`false` uses the reference implementation of every tuned kernel."""
    compile: bool | None
    """Compile the model's blocks."""
    torch_compile: bool | None
    """Another name for `compile`."""
    tf32: bool | None
    """TF32 matrix products on NVIDIA GPUs."""
    fixed_shapes: bool | None
    """Give every micro-batch the same shapes. On for `neuron`."""
    device: str | None
    """`cpu`, `cuda`, `cuda:N`, `mps` or `neuron`."""
    nproc: int | None
    """Workers on this machine; with Ray, in all."""
    fsdp: bool | None
    """Shard weights, gradients and optimizer state with FSDP2."""
    fsdp_shard_size: int | None
    """Shard within groups of so many devices, and replicate across them."""
    fsdp_cpu_offload: bool | None
    """Keep FSDP2's shards in host memory."""
    tensor_parallel_size: int | None
    """Devices that share each layer."""
    pipeline_parallel_size: int | None
    """Stages that the layers are divided into."""
    context_parallel_size: int | None
    """Devices that share the tokens of each sequence."""
    expert_parallel_size: int | None
    """Devices that divide the experts among them. Turns on `fsdp`."""
    deepspeed: LocalPath | None
    """A DeepSpeed JSON config."""
    launcher: Literal["local", "ray"] | None
    """`ray` places a run's workers on the cluster at `RAY_ADDRESS`."""
    max_restarts: int | None
    """Restarts after a worker or machine is lost."""
    ddp_timeout: int | None
    """Seconds that workers wait for a stuck one."""
    gpu: str | None
    """For `truetune plan`: the GPU to plan for, as in `h100`."""
    output_dir: LocalPath | None
    """The run's folder."""
    save_steps: float | None
    """Steps between checkpoints; below 1, a share of all steps. 0 saves only when stopped."""
    save_total_limit: int | None
    """Checkpoints kept, besides the best."""
    report_to: Sequence[Literal["wandb", "tensorboard", "mlflow", "none"]] | str | None
    """Trackers to log to."""
    run_name: str | None
    """The run's name in trackers."""
    push_to_hub: bool | None
    """Upload the result to `hub_model_id`."""
    hub_model_id: str | None
    """The Hub repository, as `owner/name`."""
    hub_private_repo: bool | None
    """Create the repository as private."""
    bf16: bool | None
    """Sets `precision` to `bf16`."""
    fp16: bool | None
    """Sets `precision` to `fp16`."""
