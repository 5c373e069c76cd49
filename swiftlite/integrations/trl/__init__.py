"""Serves the `vllm_generation` of TRL's trainers."""
