"""Serves the `generate` method of a transformers model from an engine."""
