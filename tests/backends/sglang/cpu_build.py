"""SGLang's wheels are for CUDA. With these changes its engine runs on a CPU, on its own plain PyTorch fallbacks."""

import os
from pathlib import Path

STAND_INS = Path(__file__).with_name("stand_ins")


def finish(folder, variables):
    for name in ("sgl_kernel", "torch_memory_saver"):
        (folder / f"{name}.py").symlink_to(os.path.relpath(STAND_INS / f"{name}.py", folder))
    # torchvision's own operators need CUDA. Only its transforms are used, and this file would not import without them.
    (folder / "torchvision" / "_meta_registrations.py").write_text("")
