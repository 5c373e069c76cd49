"""The settings of a config that serve training alone. Dropout, noise and checkpointing end with eval mode instead."""

from collections.abc import Iterable

from transformers import PretrainedConfig

# Not `use_cache`, which each call passes, nor router jitter, by which PhiMoE chooses its experts in eval mode too.
_FOR_INFERENCE = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,  # the auxiliary loss that it computes needs a mask for the whole batch
    "return_dict": True,
    "torchscript": False,  # in transformers 4 it overrides `return_dict`
}


def reset_training_settings_(objects: Iterable[object]) -> None:
    """In those that are configs, and in the configs inside them."""
    for config in objects:
        if isinstance(config, PretrainedConfig):
            for name, value in _FOR_INFERENCE.items():
                if getattr(config, name, value) != value:
                    setattr(config, name, value)
            reset_training_settings_(vars(config).values())
