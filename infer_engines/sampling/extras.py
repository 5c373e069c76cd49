"""The checkpoint's settings that `RequestConfig` has no field for, applied by transformers' own processors."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers
from torch import Tensor

from infer_engines.errors import UnsupportedError
from infer_engines.sampling.jobs import GenerateJob

Processor = Callable[[Tensor, Tensor], Tensor]

# Each takes the setting, the job, the length before the first new token, and the device. In transformers' order.
_BUILDERS: dict[str, Callable[[Any, GenerateJob, int, torch.device], Any]] = {
    "sequence_bias": lambda bias, *_: transformers.SequenceBiasLogitsProcessor(bias),
    "no_repeat_ngram_size": lambda size, *_: transformers.NoRepeatNGramLogitsProcessor(size),
    "bad_words_ids": lambda words, job, *_: transformers.NoBadWordsLogitsProcessor(
        words, list(job.decoding.stop_token_ids) or None
    ),
    "forced_bos_token_id": lambda token_id, *_: transformers.ForcedBOSTokenLogitsProcessor(token_id),
    "forced_eos_token_id": lambda token_id, job, start, device: transformers.ForcedEOSTokenLogitsProcessor(
        start + job.max_tokens, token_id, device
    ),
    "suppress_tokens": lambda ids, job, start, device: transformers.SuppressTokensLogitsProcessor(ids, device),
    "begin_suppress_tokens": lambda ids, job, start, device: transformers.SuppressTokensAtBeginLogitsProcessor(
        ids, start, device
    ),
}


def check_extras(job: GenerateJob, backend: str, also_supported: Collection[str] = ()) -> None:
    for name, value in job.decoding.extras.items():
        if name not in _BUILDERS and name not in also_supported:
            raise UnsupportedError(
                f"the {backend} backend cannot apply {name}={value!r} from the checkpoint's generation config: "
                "remove it there, or start from RequestConfig.for_rollout(), which turns it off"
            )


def processors_for(job: GenerateJob, start: int, device: torch.device) -> list[Processor]:
    extras = job.decoding.extras
    return [build(extras[name], job, start, device) for name, build in _BUILDERS.items() if name in extras]
