"""In the place of SGLang's compiled kernels: every name can be imported, and none can be called."""

import sys
from importlib.machinery import ModuleSpec

import torch

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return kernel


class _Submodules:
    def find_spec(self, name, path, target=None):
        is_ours = name.startswith("sgl_kernel.") and "scalar_type" not in name  # SGLang has a fallback for that one
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())


# Models that the Qwen-VL processor imports look these up.
_operators = torch.library.Library("sgl_kernel", "FRAGMENT")
for _name in (
    "fused_input_proj_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
):
    _operators.define(f"{_name}() -> ()")
