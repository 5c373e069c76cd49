"""Continuous batching over a paged KV cache, on transformers' own model classes."""
