"""From a trainer's tensors to a checked stream under the engine's names."""
