"""The batched sampler of the in-process backends."""
