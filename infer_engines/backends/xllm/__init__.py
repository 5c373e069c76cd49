"""xLLM on Ascend NPUs, in a process of its own."""
