"""Takes off what ms-swift puts on a model for training alone.

An engine refuses a replaced `forward` that it cannot compare with the class's own, as in a vision encoder.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

# Outermost first, each with the attribute or variable that holds the `forward` inside it. None changes a result.
_WRAPPERS = {
    "patch_frozen_module.<locals>.frozen_forward": "_swift_frozen_module_forward",  # turns autograd off
    "_add_gradient_checkpointing.<locals>._new_forward": "__old_forward",
    "_patch_qwen3_vl_vision_kwargs.<locals>.forward": "origin_forward",  # drops the arguments of packing
    "_compat_qwen3_vl_mixed_data.<locals>.forward": "origin_forward",  # for batches with and without images
}


@contextlib.contextmanager
def without_training_wrappers(trainer: Any) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.enter_context(trainer.template.generate_context())  # for the hook that embeds a batch's images
        for module in trainer.model.modules():
            state = vars(module)
            # accelerate's hook keeps the `forward` inside it under the second key.
            for (name, inner), key in itertools.product(_WRAPPERS.items(), ("forward", "_old_forward")):
                if getattr(getattr(state.get(key), "__code__", None), "co_qualname", None) == name:
                    restore.callback(state.__setitem__, key, state[key])
                    state[key] = state.get(inner) or inspect.getclosurevars(state[key]).nonlocals[inner]
        yield
