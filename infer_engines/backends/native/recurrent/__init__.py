"""Kernels in the place of the functions with which transformers' recurrent layers update their states."""
