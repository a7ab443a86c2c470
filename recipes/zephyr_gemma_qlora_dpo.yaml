# QLoRA DPO of Zephyr 7B Gemma, on rows with `prompt`, `chosen` and `rejected`. Set WANDB_API_KEY first.
#   truetune train recipes/zephyr_gemma_qlora_dpo.yaml --data pairs.jsonl
model: HuggingFaceH4/zephyr-7b-gemma-v0.1
objective: dpo
beta: 0.1
max_length: 1536

load_in_4bit: true
bnb_4bit_quant_type: nf4
bnb_4bit_use_double_quant: false
lora_r: 16
lora_alpha: 16
lora_dropout: 0.05  # kept in the adapter's config; DPO itself runs with dropout off
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

per_device_train_batch_size: 4
gradient_accumulation_steps: 4
max_steps: 200
learning_rate: 5e-5
lr_scheduler_type: cosine
warmup_steps: 100
optim: paged_adamw_32bit
precision: bf16
gradient_checkpointing: true

report_to: wandb
output_dir: runs/zephyr-gemma-dpo
