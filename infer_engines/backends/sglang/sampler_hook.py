"""Our sampler inside SGLang's scheduler.

Its own takes seeds only in a mode for the whole engine, has one kind of logprobs for all requests, and can pick the
ids that pad a vocabulary. So a request carries its sample, and we sample each step's tokens from SGLang's logits.
"""

import base64
import pickle
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.base import Failure, ModelInfo, Token
from infer_engines.sampling.kernels import Picks, SamplingKernels
from infer_engines.sampling.sampler import Sample, Sampler
from infer_engines.sampling.settings import Settings

_KEY = "swiftlite_sample"
MASKS_KEY = "swiftlite_sampling_masks"  # in the `meta_info` of an output


def custom_params(sample: Sample) -> dict[str, str]:
    """SGLang passes on only strings and numbers."""
    bare = replace(sample, job=replace(sample.job, token_ids=(), images=()))
    return {_KEY: base64.b64encode(pickle.dumps(bare)).decode()}


class RowByRow(SamplingKernels):
    """SGLang's batch-invariant mode leaves torch's sums alone, whose order depends on a tensor's shape and address."""

    def rows_at_a_time(self, logits: Tensor) -> int:
        return 1

    def draw(self, logits: Tensor, restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Picks:
        aligned = logits.clone()
        return super().draw(aligned, aligned if restricted is logits else restricted, unsampleable, settings)


class SamplerHook:
    """Every rank has all the logits, and the noise depends only on the request, so the ranks agree."""

    def __init__(self, worker: Any, info: ModelInfo, *, deterministic: bool) -> None:
        self._sampler = Sampler(info, torch.device(worker.model_runner.device), RowByRow() if deterministic else None)
        self._samples: WeakKeyDictionary[Any, tuple[Sample, int]] = WeakKeyDictionary()
        self._requests: list[Any] = []
        upstream = worker.forward_batch_generation

        def forward(batch: Any, *arguments: Any, **keywords: Any) -> Any:
            self._requests = batch.reqs
            return upstream(batch, *arguments, **keywords)

        worker.forward_batch_generation = forward
        type(worker.model_runner.sampling_pipeline).sample = self._sample  # the instance is frozen

    def _sample(self, output: Any, batch: Any, **_: Any) -> Tensor:
        from sglang.srt.managers.req_types import FINISH_ABORT, FINISH_MATCHED_TOKEN

        requests, logits = self._requests, output.next_token_logits
        rows = zip(requests, batch.seq_lens_cpu.tolist(), strict=False)  # the batch may be padded
        due = {row: sample for row, pair in enumerate(rows) if (sample := self._sample_of(*pair))}
        tokens = [Token(0, 0, 0, None, [], None)] * len(requests)  # for the rows whose token is thrown away
        outputs = (
            self._sampler.advance(logits if len(due) == len(logits) else logits[[*due]], [*due.values()]) if due else []
        )
        for row, token in zip(due, outputs, strict=True):
            if isinstance(token, Failure):
                requests[row].to_finish = FINISH_ABORT(str(token.error))
                continue
            tokens[row] = token
            if token.finish_reason == "stop" and requests[row].to_finish is None:
                requests[row].to_finish = FINISH_MATCHED_TOKEN(token.token_id)
        output.next_token_logprobs = torch.tensor([token.logprob or 0.0 for token in tokens], device="cpu")
        output.next_token_top_logprobs_idx = [[each for each, _ in token.top_logprobs] for token in tokens]
        output.next_token_top_logprobs_val = [[value for _, value in token.top_logprobs] for token in tokens]
        masks = [token.sampling_mask for token in tokens]
        output.customized_info = {MASKS_KEY: masks} if any(masks) else None
        return devices.send([token.token_id for token in tokens], logits.device, torch.long)

    def _sample_of(self, request: Any, length: int) -> Sample | None:
        """None for a score, and for a chunk of a prompt that is not its last."""
        packed = (request.sampling_params.custom_params or {}).get(_KEY)
        if packed is None or length < len(request.origin_input_ids) + len(request.output_ids):
            return None
        if request not in self._samples:
            sample = pickle.loads(base64.b64decode(packed))
            self._samples[request] = sample, sample.generated
            # Only our ids stop it. With `ignore_eos`, SGLang would reserve cache for the longest answer of each.
            request.eos_token_ids, request.tokenizer = set(), None
        sample, before = self._samples[request]
        if lost := sample.generated - before - len(request.output_ids):  # sampled, but SGLang retracted that step
            del sample.token_ids[-lost:]
            sample.generated -= lost
        return sample
