# The tutorial's second run. The pairs are model-written.
model: runs/pirate
data: examples/pirate_pairs.jsonl
lora_r: 16
batch_size: 4
eval_fraction: 0.25
output_dir: runs/polite-pirate
