"""What the backends that run a transformers model in this process have in common."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from infer_engines.backends.base import Backend, ModelInfo, WeightSpec
from infer_engines.models.local import LocalModel
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sampler

_CAPABILITIES = frozenset(
    {
        Capability.STREAMING,
        Capability.ABORT,
        Capability.SEED,
        Capability.LOGPROBS_RAW,
        Capability.LOGPROBS_TEMPERATURE,
        Capability.LOGPROBS_SAMPLED,
        Capability.SCORE,
        Capability.BEAM_SEARCH,
        Capability.WEIGHT_UPDATE,
    }
)


class LocalBackend(Backend):
    def __init__(self, model: LocalModel, info: ModelInfo, max_num_seqs: int) -> None:
        self.info = info
        self.max_num_seqs = max_num_seqs
        # Scoring takes one list of ids, and an encoder-decoder model would need two.
        self.capabilities = _CAPABILITIES - {Capability.SCORE} if info.is_encoder_decoder else _CAPABILITIES
        self._model = model
        self._sampler = Sampler(info, model.device)

    @property
    def shares_weights(self) -> bool:
        return self._model.shared

    def weight_specs(self) -> Mapping[str, WeightSpec]:
        return self._model.specs()

    def follows(self, module: nn.Module) -> bool:
        return self._model.follows(module)

    def write_weights(self, weights: Iterable[tuple[str, Tensor]]) -> int:
        return self._model.write(weights)
