"""What a trainer's module computes with besides its stored tensors, and so no update can send."""

import re
from typing import Any

from infer_engines.errors import WeightSyncError

_CHANGES_THE_OUTPUT = re.compile(
    r"rope|rotary|window|_eps|epsilon|_act(ivation)?$|activation_f|softcap|_heads$|per_tok|norm_topk|scal(ar|ing)"
    r"|multiplier|layer_types|^vocab_size$"
)


def check_same_settings(trainer: Any, skeleton: Any) -> None:
    if not hasattr(getattr(trainer, "config", None), "get_text_config"):
        return
    theirs, ours = (model.config.get_text_config().to_dict() for model in (trainer, skeleton))
    differing = [
        f"{name} is {theirs[name]!r} for the trainer and {ours[name]!r} for the engine"
        for name in sorted(theirs.keys() & ours.keys())
        if _CHANGES_THE_OUTPUT.search(name) and theirs[name] != ours[name]
    ]
    if differing:
        raise WeightSyncError(
            f"the same weights would give other answers, because {'; '.join(differing)}: load an engine from this model"
        )


def has_coarser_rotary(trainer: Any, skeleton: Any) -> bool:
    """`model.to(torch.bfloat16)` also rounds the rotary frequencies, which loading in that dtype does not."""

    def precision(model: Any) -> int:
        sizes = [buffer.dtype.itemsize for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
        return int(min(sizes, default=4))

    return precision(trainer) < precision(skeleton)
