"""Triton compiles a kernel again for each way in which its arguments are aligned, and may then sum in another order.

Where a batch's rows lie must not decide their bits, so kernels that sum get their inputs through these functions.
"""

import torch
from torch import Tensor

_MULTIPLE = 16  # of bytes in an address, and of elements in a stride


def aligned(x: Tensor) -> Tensor:
    """Contiguous, too."""
    is_fit = x.is_contiguous() and x.data_ptr() % _MULTIPLE == 0
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def aligned_rows(x: Tensor) -> tuple[Tensor, int]:
    """x as [rows, width], with the stride of its rows. They may stay apart if that aligns them as if they were not."""
    rows = x.reshape(-1, width := x.shape[-1])
    if rows.stride(1) == 1 and not any(each % _MULTIPLE for each in (width, rows.stride(0), rows.data_ptr())):
        return rows, rows.stride(0)
    return aligned(rows), width
