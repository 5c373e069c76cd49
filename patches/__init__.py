"""Version-gated fixes to third-party code. Importing this changes nothing.

Imports inside the package are relative, because it is loaded under another name when a user has a `patches.py`.
"""

from .patch import PatchError
from .registry import applied, apply, apply_inherited, revert, status

__all__ = ["PatchError", "applied", "apply", "apply_inherited", "revert", "status"]
