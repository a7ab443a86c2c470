"""`eval_tasks`: lm-evaluation-harness, on the weights that are training."""
