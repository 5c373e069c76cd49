"""What the backends that run a transformers model in this process have in common."""

from collections.abc import Iterable

import torch
from torch import nn

from infer_engines.backends.base import Backend, ModelInfo
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sampler
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.writer import WeightWriter


class LocalBackend(Backend):
    def __init__(self, model: LocalModel, info: ModelInfo, views: Views, max_num_seqs: int) -> None:
        self.info = info
        self.max_num_seqs = max_num_seqs
        self.capabilities = _capabilities(model, info)
        self._model = model
        self._views = views
        self._sampler = Sampler(info, model.device)

    @property
    def shares_weights(self) -> bool:
        return self._model.shared

    def layout(self) -> Layout:
        return self._model.layout()

    def follows(self, module: nn.Module) -> bool:
        return self._model.follows(module)

    def take_merged(self) -> set[str]:
        return self._model.take_merged()

    def weight_writer(self) -> WeightWriter:
        return self._model.writer()

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        specs = self.layout().specs
        return {weight.name: fingerprint(weight, specs[weight.name].dtype) for weight in self._read_back(adapter)}

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int:
        return fingerprint(Weight(name, self._model.base_tensor(name)), dtype)

    def _read_back(self, adapter: Adapter | None) -> Iterable[Weight]:
        return self._views.read_back(adapter)


def probe() -> str:
    return "streaming, abort, seeds, score, weight updates, adapters, sleep, beam search, images"


def _capabilities(model: LocalModel, info: ModelInfo) -> frozenset[Capability]:
    lacking = set() if info.vision else {Capability.IMAGES}
    if info.is_encoder_decoder:
        lacking.add(Capability.SCORE)  # it takes one list of ids, and such a model would need two
    if model.quantised:  # we do not know how its tensors are packed
        lacking |= {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK}
        lacking |= set() if model.shared else {Capability.SLEEP}
    return frozenset(Capability) - lacking
