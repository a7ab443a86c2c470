"""A GPU's fast paths are screened in a child process, on the model's first blocks, before a run uses them."""
