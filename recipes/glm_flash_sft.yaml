# Full chat SFT of GLM-4.7-Flash on `messages` rows, sharded over all local GPUs. Set HF_TOKEN first.
#   truetune train recipes/glm_flash_sft.yaml --data chats.jsonl --hub_model_id YOU/glm-4.7-flash-sft
# Run `truetune plan` with the same arguments first, to see how many GPUs it needs.
model: zai-org/GLM-4.7-Flash
objective: sft
max_length: 2048

max_steps: 100
per_device_train_batch_size: 8
learning_rate: 1e-4
lr_scheduler_type: linear
warmup_steps: 10
weight_decay: 0.01
precision: bf16
tf32: true

fsdp: true
gradient_checkpointing: true

save_steps: 500
push_to_hub: true
hub_model_id: glm-4.7-flash-sft  # with no owner, it goes under the token's account
hub_private_repo: true
output_dir: runs/glm-flash-sft
