"""Files to trees: readers, row shapes, chat rendering, token caches and the step plan."""
