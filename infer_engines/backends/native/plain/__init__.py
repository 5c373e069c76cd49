"""Paged attention in plain PyTorch: the reference for the kernels, and what runs where they cannot."""
