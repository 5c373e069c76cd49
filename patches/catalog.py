"""Every patch, in the order in which they are applied."""

from . import ascend, lmdeploy, ms_swift, sglang, trl, vllm
from .patch import Patch

PATCHES: tuple[Patch, ...] = (
    *lmdeploy.PATCHES,
    *sglang.PATCHES,
    *vllm.PATCHES,
    *ascend.PATCHES,
    *trl.PATCHES,
    *ms_swift.PATCHES,
)
