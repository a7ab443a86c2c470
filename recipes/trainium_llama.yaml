# Continued pre-training of a Llama on AWS Trainium, from a tokenised and packed save_to_disk data set.
#   truetune train recipes/trainium_llama.yaml --data packed_dataset
# It has not run on that hardware: see docs/scaling.md.
model: meta-llama/Llama-3.1-8B
max_length: 2048

device: neuron
nproc: 64  # the logical cores of a trn2.48xlarge
tensor_parallel_size: 8
fsdp: true
precision: bf16
micro_batch_tokens: 2048  # the one shape that is compiled
gradient_checkpointing: true

batch_size: 128
num_train_epochs: 3
learning_rate: 5e-5

save_steps: 500
save_total_limit: 2
output_dir: runs/llama-trainium
