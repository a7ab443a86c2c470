# GRPO on GSM8K's word problems, with LoRA on one GPU. It needs the math extra: pip install ".[math]"
#   truetune train recipes/gsm8k_grpo.yaml
# Accuracy on the test split, before and after:
#   truetune eval recipes/gsm8k_grpo.yaml
#   truetune eval recipes/gsm8k_grpo.yaml --model runs/gsm8k-grpo
# These settings have run on tiny models only, and are not tuned.
model: Qwen/Qwen2.5-1.5B-Instruct
lora_r: 16
data: openai/gsm8k
dataset_config: main
eval_data:
  - {path: openai/gsm8k, split: test}

objective: grpo
reward_funcs: [math]
batch_size: 16
max_completion_length: 512
mask_truncated_completions: true
epsilon_high: 0.28
max_resample_times: 1

max_steps: 300
learning_rate: 2.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10
eval_steps: 50

output_dir: runs/gsm8k-grpo
