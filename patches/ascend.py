"""Patches to vllm-ascend."""

from .patch import Patch

PATCHES: tuple[Patch, ...] = ()
