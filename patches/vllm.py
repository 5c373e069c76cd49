"""Patches to vLLM."""

from .patch import Patch

PATCHES: tuple[Patch, ...] = ()
