"""A whole backend: one forward pass for each token, with no cache. The engine does everything else."""

import itertools

import torch
from transformers import AutoModelForCausalLM

from infer_engines.backends.external.backend import ExternalBackend
from infer_engines.backends.external.checkpoint import open_checkpoint
from infer_engines.protocol import EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Sample, Sampler
from swiftlite import Capability, InvalidRequestError, UnsupportedError


def load(request, *, max_num_seqs=8):
    """The entry point. Its keywords are the backend's options, and `load_engine` refuses any other."""
    if not isinstance(max_num_seqs, int) or max_num_seqs < 1:
        raise InvalidRequestError(f"max_num_seqs must be a positive integer, not {max_num_seqs!r}")
    with open_checkpoint(request, "plain") as checkpoint:
        if not checkpoint.has_weights:
            raise UnsupportedError("the plain backend loads checkpoints, and no live module")
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint.place, dtype=checkpoint.dtype, trust_remote_code=request.trust_remote_code
        )
        return PlainBackend(checkpoint, model.to(checkpoint.device), max_num_seqs)


class PlainBackend(ExternalBackend):
    name = "plain"
    capabilities = frozenset(  # the engine refuses the others by name
        {
            Capability.STREAMING,
            Capability.ABORT,
            Capability.SEED,
            Capability.LOGPROBS_RAW,
            Capability.LOGPROBS_TEMPERATURE,
            Capability.LOGPROBS_SAMPLED,
            Capability.LOGIT_BIAS,
            Capability.SAMPLING_MASK,
            Capability.WEIGHT_UPDATE,
        }
    )

    def __init__(self, checkpoint, model, max_num_seqs):
        super().__init__(checkpoint)
        self.max_num_seqs = max_num_seqs
        self._model = model
        self._sampler = Sampler(self.info, model.device)
        self._samples = {}  # the unfinished ones, by job id and index

    def check(self, job):
        check_extras(job, self.name)

    def add(self, job):
        self._samples |= {(job.id, index): Sample(job, index, [*job.token_ids]) for index in range(job.decoding.n)}

    @torch.no_grad()
    def step(self):
        samples = [*itertools.islice(self._samples.values(), self.max_num_seqs)]
        rows = [torch.tensor([sample.token_ids], device=self._model.device) for sample in samples]
        logits = torch.cat([self._model(row, use_cache=False, logits_to_keep=1).logits[:, -1] for row in rows])
        outputs = self._sampler.advance(logits, samples)  # a `Token` or a `Failure` for each
        for sample, output in zip(samples, outputs, strict=True):
            if getattr(output, "finish_reason", None):
                self.cancel(sample.job.id, sample.index)
        return outputs

    def cancel(self, job_id, index=None):
        for key in [key for key in self._samples if key[0] == job_id and index in (None, key[1])]:
            del self._samples[key]

    def write_weights(self, weights):
        tensors = self._model.state_dict()
        return sum(tensors[name].copy_(tensor.detach()).nbytes for name, tensor in weights)

    def stats(self):
        running = min(len(self._samples), self.max_num_seqs)
        return EngineStats(running, waiting=len(self._samples) - running)

    def close(self):
        self._model = None
        super().close()
