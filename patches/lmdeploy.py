"""Patches to LMDeploy."""

from .patch import Patch

PATCHES: tuple[Patch, ...] = ()
