"""The two kinds of draft model: the model itself in 8 bits, and a smaller one."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache, LayerShape
from infer_engines.backends.native.executor import ModelExecutor
from infer_engines.backends.native.graphs.runner import StepLimits
from infer_engines.backends.native.runner import inference_on
from infer_engines.backends.native.scheduler import Sequence, Span, Step
from infer_engines.backends.native.speculation.int8 import Int8Weights
from infer_engines.backends.native.speculation.policy import DraftPolicy
from infer_engines.backends.native.startup.kernel_selection import KernelSelection
from infer_engines.backends.native.startup.memory import weight_bytes
from infer_engines.backends.native.window import UNLIMITED
from infer_engines.lora import Adapter
from infer_engines.models.local import LocalModel

_LOW_ACCEPTANCE = 0.9  # for an 8-bit copy of the very weights


class Draft(ABC):
    """Its weights are on the device from the load on, so the KV cache is sized around them."""

    shapes: tuple[LayerShape, ...] = ()  # of the layers that it adds to the KV cache
    max_model_len = UNLIMITED
    _executor: ModelExecutor

    @abstractmethod
    def use_cache(self, cache: KVCache, limits: StepLimits) -> None:
        """Once, before that is allocated."""

    @abstractmethod
    def prepare(self, sequences: list[Sequence], policy: DraftPolicy) -> bool:
        """Does work that was put off while nothing was drafted, and returns whether a round can begin.

        It is not timed, since later rounds will not repeat it.
        """

    @abstractmethod
    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        """[sequences, vocab], after the last token of each. Those of one adapter must be neighbours."""

    @property
    @abstractmethod
    def absent_bytes(self) -> int: ...

    @abstractmethod
    def refresh(self, adapter: Adapter | None) -> None: ...

    @abstractmethod
    def capture_graphs(self) -> None: ...

    @abstractmethod
    def sleep(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class SelfDraft(Draft):
    """It reads the model's own keys and values. It writes only to the slots that the verifying pass writes again."""

    def __init__(self, model: LocalModel, kernels: KernelSelection) -> None:
        self._model = model
        self._weights = Int8Weights(model, kernels)
        self._sources: set[int] = set()  # the ids of the parameters that the copy was made from, while there is one
        self._quantize()

    def use_cache(self, cache: KVCache, limits: StepLimits) -> None:
        self._executor = ModelExecutor(self._model, cache, self._weights.selection, limits._replace(max_batch_tokens=0))

    def prepare(self, sequences: list[Sequence], policy: DraftPolicy) -> bool:
        """Shared weights may change whenever the engine is idle, so there it waits for a sign that they have."""
        still_serves = self._model.shared and self._sources and policy.acceptance >= _LOW_ACCEPTANCE
        if self._may_be_stale and not still_serves:
            self._quantize()
            policy.forget_acceptance()
        return True

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        step = Step([_last_token(sequence) for sequence in sequences])
        *others, last = step.by_adapter().items()
        earlier = [self._executor.execute(adapter, spans, step).clone() for adapter, spans in others]
        logits = self._executor.execute(*last, step)
        return torch.cat([*earlier, logits]) if earlier else logits

    @property
    def absent_bytes(self) -> int:
        return 0 if self._sources else self._weights.nbytes

    def refresh(self, adapter: Adapter | None) -> None:
        self._executor.refresh(adapter)
        if adapter is None:
            self._may_be_stale = True
            self._free_if_replaced()

    def capture_graphs(self) -> None:
        if self._may_be_stale:
            self._quantize()
        self._executor.capture_graphs()

    def sleep(self) -> None:
        self._executor.refresh(None)
        self._executor.release_weights()
        self._weights.free()
        self._sources, self._may_be_stale = set(), True

    def close(self) -> None:
        self.sleep()

    def _quantize(self) -> None:
        self._free_if_replaced()
        with inference_on(self._model.device):
            self._weights.quantize()
        self._sources, self._may_be_stale = self._model.parameter_ids(), False

    def _free_if_replaced(self) -> None:
        """A new parameter gets a new copy, even over the same memory, and the graphs would still read the old one."""
        if self._sources and self._sources != self._model.parameter_ids():
            self.sleep()


class DraftCache(KVCache):
    hashes: dict[int, bytes | None]  # by block: of the tokens for which it is full. The model's may hold others

    def allocate(self) -> None:
        super().allocate()
        self.hashes = {}


class SmallDraft(Draft):
    """Its keys and values lie in tensors of its own, under the model's block tables. It takes no adapter or image."""

    def __init__(
        self,
        model: LocalModel,
        kernels: KernelSelection,
        shapes: tuple[LayerShape, ...],
        max_model_len: int,
        vocab_size: int,
    ) -> None:
        """`vocab_size` is that of the model for which it drafts."""
        self.shapes, self.max_model_len = shapes, max_model_len
        self._model, self._kernels, self._vocab_size = model, kernels, vocab_size

    def use_cache(self, cache: KVCache, limits: StepLimits) -> None:
        cache.draft = self._cache = DraftCache(self.shapes, cache.num_blocks, cache.device)
        self._chunk = limits.max_batch_tokens
        limits = limits._replace(max_batch_tokens=0)  # no graphs for its prefill
        self._executor = ModelExecutor(self._model, self._cache, self._kernels, limits, self._clamp_ids_)

    def prepare(self, sequences: list[Sequence], policy: DraftPolicy) -> bool:
        """Computes one chunk of the keys that it lacks, so that a new request waits no longer than for a prefill."""
        self._model.restore()
        step = Step()
        for sequence in sequences:
            self._skip_held_blocks(sequence)
            start = sequence.drafted
            if _is_behind(sequence) and step.tokens < self._chunk:
                sequence.drafted = end = min(len(sequence.token_ids) - 1, start + self._chunk - step.tokens)
                step.spans.append(Span(replace(sequence, images=None), start, end, end, ()))
                step.tokens += end - start
            self._note_blocks(sequence, start)  # now, for the next one that shares them
        try:
            if step.spans:
                self._executor.execute(None, step.spans, step)
        except BaseException:
            self._cache.hashes.clear()
            for sequence in sequences:
                sequence.drafted = 0
            raise
        return not any(map(_is_behind, sequences))

    def next_logits(self, sequences: list[Sequence]) -> Tensor:
        spans = []
        for sequence in sequences:
            last = _last_token(replace(sequence, images=None) if sequence.images else sequence)
            if sequence.drafted < last.start:  # the last draft of a round that was right throughout
                spans.append(Span(last.sequence, last.start - 1, last.start, last.start, ()))
            spans.append(last)
            sequence.drafted = last.end
        logits = self._executor.execute(None, spans, Step())
        lacking = self._vocab_size - logits.shape[1]
        return functional.pad(logits, (0, lacking), value=-torch.inf) if lacking > 0 else logits

    @property
    def absent_bytes(self) -> int:
        return 0 if self._model.is_on_device else weight_bytes(self._model)

    def refresh(self, adapter: Adapter | None) -> None:
        """Neither its weights nor its keys depend on the model's."""
        if adapter is None:
            self._executor.refresh(None)

    def capture_graphs(self) -> None:
        self._model.restore()
        self._executor.capture_graphs()

    def sleep(self) -> None:
        self._executor.refresh(None)
        self._executor.release_weights()
        self._model.offload(discard=False)  # no update would bring them back

    def close(self) -> None:
        self._executor.refresh(None)
        self._executor.release_weights()
        self._model.close()

    def _skip_held_blocks(self, sequence: Sequence) -> None:
        """The full ones in which it has the sequence's keys already."""
        for index in range(sequence.drafted // BLOCK_SIZE, (len(sequence.token_ids) - 1) // BLOCK_SIZE):
            end = (index + 1) * BLOCK_SIZE
            if self._cache.hashes.get(sequence.blocks[index]) != sequence.hash_of(end, BLOCK_SIZE):
                break
            sequence.drafted = end

    def _note_blocks(self, sequence: Sequence, start: int) -> None:
        """What they hold, from the one before position `start` on, which the last round may have filled."""
        for index in range(max(start // BLOCK_SIZE - 1, 0), len(sequence.blocks)):
            end = (index + 1) * BLOCK_SIZE
            is_full = end <= sequence.drafted
            self._cache.hashes[sequence.blocks[index]] = sequence.hash_of(end, BLOCK_SIZE) if is_full else None

    def _clamp_ids_(self, view: Any) -> None:
        """The model may have more, such as an image token."""
        embedding = view.get_input_embeddings()
        if (rows := len(embedding.weight)) < self._vocab_size:
            embedding.register_forward_pre_hook(lambda module, args: (args[0].clamp(max=rows - 1), *args[1:]))


def _is_behind(sequence: Sequence) -> bool:
    """A round's first pass can take the last two tokens."""
    return sequence.drafted < len(sequence.token_ids) - 2


def _last_token(sequence: Sequence) -> Span:
    end = len(sequence.token_ids)
    return Span(sequence, end - 1, end, end - 1, ())
