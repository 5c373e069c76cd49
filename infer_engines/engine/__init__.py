"""The engine that every backend shares: input and output processing, the loop, and the state of its weights."""
