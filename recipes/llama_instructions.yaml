# A Llama on rows with `instruction` and `content`. From a checkpoint:
#   truetune train recipes/llama_instructions.yaml --data rows.jsonl
# From scratch, at a size of your choice, add:
#   --from_scratch --num_hidden_layers 8 --hidden_size 512 --num_attention_heads 8
# With DeepSpeed ZeRO-2 over several GPUs, add:
#   --deepspeed recipes/llama_instructions_deepspeed.json
model: HuggingFaceTB/SmolLM2-135M
chat_template: raw  # the instruction, the answer and EOS, with nothing between them
max_length: 2048

num_train_epochs: 3
batch_size: 16
lr_scheduler_type: linear
warmup_steps: 0
optim: adamw
adam_beta1: 0.9
adam_beta2: 0.95
weight_decay: 0.1

output_dir: runs/llama-instructions
