"""Where a step runs: one process, or many on torch.distributed."""
