"""What the vLLM backend cannot do on release 0.7.3."""

from infer_engines.backends.base import GenerateJob, Job
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.backends.vllm import legacy_worker
from infer_engines.backends.vllm.backend import VllmBackend
from infer_engines.backends.vllm.legacy_arguments import refusal
from infer_engines.protocol import Capability

_MAX_REPETITION_PENALTY = 2


class LegacyBackend(VllmBackend):
    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            if job.decoding.repetition_penalty > _MAX_REPETITION_PENALTY:
                raise refusal(f"a repetition_penalty above {_MAX_REPETITION_PENALTY}")
            if setting := why_modes_differ(job, "sampled"):
                mode = job.decoding.logprobs_mode
                raise refusal(f"logprobs_mode={mode!r} with {setting}: ask for logprobs_mode='sampled'")
        super().check(job)

    def _lacking(self) -> dict[Capability, str]:
        lacking, model = super()._lacking(), self._driver.config.model_config
        lacking[Capability.IMAGES] = "they need a later vLLM than 0.7.3"
        repacked = {
            "quantised weights": model.quantization is not None,
            "latent attention, unless VLLM_MLA_DISABLE=1": model.use_mla,
            "experts on a CPU": any(self._driver.on_workers(legacy_worker.has_packed_experts)),
        }
        for what in filter(repacked.get, repacked):
            lacking[Capability.WEIGHT_UPDATE] = f"vLLM 0.7.3 repacks {what}, and only as it starts"
        return lacking
