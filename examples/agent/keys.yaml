# SmolLM2 learns a task of three turns, in a few minutes on a CPU. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/agent/keys.jsonl
agent: examples/agent/keys.py:find_key
eval_fraction: 0.25
max_completion_length: 4
lora_r: 16
learning_rate: 5e-4
batch_size: 2
max_steps: 10
eval_steps: 10
output_dir: runs/keys
