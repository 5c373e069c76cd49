"""Decides how each of a hybrid's mixers prefills under `deterministic=True`."""

from dataclasses import replace
from typing import Any

import torch

from infer_engines.backends.native.deterministic.mode import NotInvariantError
from infer_engines.backends.native.recurrent.fusions import RecurrentFusions
from infer_engines.backends.native.recurrent.substitutes import DeltaRule
from infer_engines.backends.native.state.layout import Mixer, StateLayout

_LANES = 16  # the delta rule's kernels take whole vectors


def recurrent_prefill(layout: StateLayout, view: Any, fusions: RecurrentFusions | None) -> StateLayout:
    """A chunked scan rounds by where its chunks start, so a mixer that has one prefills as it decodes."""
    if layout.unpaged:
        raise NotInvariantError(f"{layout.unpaged[0].path} attends in its own code, whose sums depend on the chunks")
    if fusions:
        fusions.only(DeltaRule).use_in_(view)

    def takes_chunks(mixer: Mixer) -> bool:
        """A convolution does, and the kernel of the delta rule, which is recurrent in a prefill too."""
        states = [tensor for (_, (name, _)), tensor in mixer.tensors.items() if name != "conv_states"]
        fit = all(each.dtype is torch.float32 and not any(size % _LANES for size in each.shape[2:]) for each in states)
        return not states or (fit and "forward" in vars(view.get_submodule(mixer.path)))

    return replace(layout, recurrent=[replace(each, by_token=not takes_chunks(each)) for each in layout.recurrent])
