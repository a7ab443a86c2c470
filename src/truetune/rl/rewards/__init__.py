"""What scores an answer, and the tools that a model can call on its way to one."""
