"""Whether a LoRA is kept apart from the engine's weights or merged into them, and what a merge would lose."""

from collections.abc import Callable

from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import AdapterWeights, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.names import abridged

MAX_MERGE_LOSS = 0.05
HOW_TO_MERGE = ": merge it, with update_weights(source), load_engine(source) or --merge_lora true"


class Merger:
    """Merges one source's LoRA, and measures the share of its update that the engine's dtype rounds away."""

    def __init__(self, layout: Layout, why_merged: str | None) -> None:
        """Without `why_merged`, the user has asked for the merge, and any loss is allowed."""
        self._layout, self._why_merged = layout, why_merged
        self._kept = self._whole = 0.0

    def merge(self, weight: Weight) -> Weight:
        merged = weight.merged()
        dtype = self._layout.dtype_of(weight.name)
        if weight.loras and self._why_merged is not None and dtype.itemsize == 2:
            # A projection, so that the rounding noise which any 16-bit weights have does not count as a loss.
            update = merged.tensor - weight.tensor
            rounded = merged.tensor.to(dtype).float().sub_(weight.tensor.to(dtype))
            self._kept += float(rounded.mul_(update).sum())
            self._whole += float(update.square_().sum())
        return merged

    def check_loss(self) -> None:
        if self._whole - self._kept > MAX_MERGE_LOSS * self._whole:
            raise WeightSyncError(
                f"merging this LoRA into 16-bit weights would round away {1 - self._kept / self._whole:.0%} of its "
                f"update, and it cannot be kept apart ({self._why_merged}). Train other layers, run the engine in "
                "float32, or accept the loss with merge_lora=True (--merge_lora true)"
            )


def keep_apart(
    adapter: AdapterWeights,
    layout: Layout,
    merge_lora: bool | None,
    check: Callable[[AdapterWeights], None],
    *,
    deterministic: bool,
) -> tuple[AdapterWeights | None, str | None]:
    """The part of a source's adapter that stays apart, and else the `why_merged` of a `Merger`.

    `check` raises `UnsupportedError` for an adapter that the backend cannot run.
    """
    # `lora_bias` on a layer that has no bias has nothing to be merged into.
    unmergeable = [name for name in adapter.loras if name not in layout.specs and layout.spec_for_lora(name)]
    if unmergeable and merge_lora:
        raise no_bias_error(unmergeable, "leave merge_lora out")
    # A merge rounds in 16 bits, and its last bits can depend on the number of threads.
    is_inexact = deterministic or any(layout.dtype_of(name).itemsize == 2 for name in adapter.loras)
    if not adapter.loras or merge_lora or (merge_lora is None and not is_inexact and not unmergeable):
        return None, None
    # Tensors that are trained whole lose nothing in the weights, though the base is then gone.
    candidates = [adapter, AdapterWeights(adapter.loras, {})] if merge_lora is None and adapter.replaced else [adapter]
    for candidate in candidates:
        try:
            _check_targets(candidate, layout)
            check(candidate)
        except UnsupportedError as error:
            if merge_lora is False:
                raise
            why_merged = str(error).removesuffix(HOW_TO_MERGE)
        else:
            return candidate, None
    if unmergeable:
        raise no_bias_error(unmergeable, f"the adapter cannot be kept apart either ({why_merged})")
    return None, why_merged


def no_bias_error(names: list[str], advice: str) -> UnsupportedError:
    return UnsupportedError(f"lora_bias cannot be merged, since the model has no {abridged(names)}: {advice}")


def _check_targets(adapter: AdapterWeights, layout: Layout) -> None:
    if renamed := [name for name in adapter.targets if layout.spec_for_lora(name) is None]:
        raise UnsupportedError(f"the engine does not hold {abridged(renamed)} as the trainer does")
    check_layer_targets(adapter, layout)


def check_layer_targets(adapter: AdapterWeights, layout: Layout) -> None:
    """Raises for a target that is not the matrix or the bias of a linear layer or an embedding."""

    def is_layer(name: str) -> bool:
        path, _, leaf = name.rpartition(".")
        kinds = {kind.__name__ for kind in type(layout.skeleton.get_submodule(path)).__mro__}
        return leaf in ("weight", "bias") and not kinds.isdisjoint({"Linear", "Conv1D", "Embedding"})

    if names := [name for name in adapter.loras if layout.spec_for_lora(name) and not is_layer(name)]:
        what = f"LoRA on convolutions or on parameters, such as fused experts ({abridged(names)})"
        raise UnsupportedError(f"an adapter cannot have {what}{HOW_TO_MERGE}")
