"""Kernels in the place of whole modules, chosen by what each module computes."""
