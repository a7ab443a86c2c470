# GPT-2 124M from scratch, on Megatron files made with GPT-2's tokenizer.
#   truetune train recipes/gpt2_124m_megatron.yaml --data corpus_text_document
model: gpt2
from_scratch: true
num_hidden_layers: 12
num_attention_heads: 12
hidden_size: 768
model_config: {resid_pdrop: 0.1, embd_pdrop: 0.1, attn_pdrop: 0.1}

split: 949,50,1
max_length: 1024

per_device_train_batch_size: 4
max_steps: 10000
learning_rate: 5e-5
lr_scheduler_type: constant
warmup_steps: 0
optim: adamw
precision: bf16  # fp16 on GPUs before Ampere

eval_steps: 4000
eval_max_batches: 250
save_steps: 8000
save_total_limit: 20
output_dir: runs/gpt2-124m
