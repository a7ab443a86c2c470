# A small Llama from scratch that writes like a play within ten minutes on two CPU cores.
#   truetune train recipes/shakespeare.yaml --data tinyshakespeare.txt
model: llama
from_scratch: true
tokenizer: openai-community/gpt2
num_hidden_layers: 4
hidden_size: 128
num_attention_heads: 4
model_config: {tie_word_embeddings: true}

max_length: 128
eval_fraction: 0.03

batch_size: 16
max_steps: 400
optim: muon
learning_rate: 6e-3

eval_steps: 100
load_best_model_at_end: true
sample_prompts: ["ROMEO:\n"]
output_dir: runs/shakespeare
