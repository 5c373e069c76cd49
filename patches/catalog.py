"""Every patch, in the order in which they are applied."""

from . import ascend, lmdeploy, vllm
from .patch import Patch

PATCHES: tuple[Patch, ...] = (*lmdeploy.PATCHES, *vllm.PATCHES, *ascend.PATCHES)
