"""What the backends that run a transformers model in this process have in common."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.backends.base import Backend, ModelInfo
from infer_engines.images.vision import PreparedImage
from infer_engines.lora import Adapter, LoraUpdate, Weight
from infer_engines.models.local import LocalModel, LocalWriter
from infer_engines.protocol import Capability
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.forwards import Hook
from infer_engines.weights.layout import Layout
from infer_engines.weights.rotary import Frequencies
from infer_engines.weights.transfer.writer import WeightWriter


class LocalBackend(Backend):
    takes_frequencies = True

    def __init__(self, model: LocalModel, info: ModelInfo, max_num_seqs: int) -> None:
        self.info = info
        self.max_num_seqs = max_num_seqs
        self.lacking = {Capability.ROUTED_EXPERTS: "only the native backend records them"}
        self.capabilities = _capabilities(model, info).difference(self.lacking)
        self._model = model

    @property
    def shared_module(self) -> nn.Module | None:
        return self._model.shared_module

    def layout(self) -> Layout:
        return self._model.layout()

    def hooks(self) -> list[Hook]:
        return self._model.hooks()

    def keep_hooks(self, hooks: Collection[Hook]) -> None:
        self._model.keep_hooks(hooks)

    def frequencies(self) -> Frequencies:
        return self._model.frequencies()

    def set_frequencies(self, frequencies: Frequencies) -> None:
        self._model.set_frequencies(frequencies)

    def take_lora(self) -> LoraUpdate | None:
        return self._model.take_lora()

    def take_merged(self) -> set[str]:
        return self._model.take_merged()

    def weight_writer(self) -> WeightWriter:
        return LocalWriter(self._model)

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        specs = self.layout().specs
        return {weight.name: fingerprint(weight, specs[weight.name].dtype) for weight in self.read_back(adapter)}

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int:
        return fingerprint(Weight(name, self._model.base_tensor(name)), dtype)

    @abstractmethod
    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        """The tensors that a request with this adapter is computed with."""


def probe() -> str:
    return "streaming, abort, seeds, score, weight updates, adapters, sleep, beam search, images"


def image_inputs(
    model: Any, info: ModelInfo, input_ids: Tensor, rows: Sequence[Sequence[PreparedImage]]
) -> dict[str, Tensor]:
    inputs = info.vision.model_inputs(input_ids, rows) if info.vision else {}
    return {name: t.to(model.device, model.dtype if t.is_floating_point() else None) for name, t in inputs.items()}


def _capabilities(model: LocalModel, info: ModelInfo) -> frozenset[Capability]:
    lacking = set() if info.vision else {Capability.IMAGES}
    if info.is_encoder_decoder:
        lacking |= {Capability.SCORE, Capability.SCORE_TOP_LOGPROBS}  # such a model would need two lists of ids
    if model.quantised:  # we do not know how its tensors are packed
        lacking |= {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK}
        lacking |= set() if model.shared else {Capability.SLEEP}
    return frozenset(Capability) - lacking
