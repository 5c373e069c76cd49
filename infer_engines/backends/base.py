"""All that the engine knows of a backend: jobs go in, and outputs come out. Backends import those types from here."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from infer_engines.errors import UnsupportedError, name_choices
from infer_engines.models.spec import ModelInfo, ModelRequest
from infer_engines.sampling.jobs import Aborted, Failure, GenerateJob, Job, Output, ScoreJob, Scores, Token  # noqa: F401
from infer_engines.weights.transfer.writer import InPlaceWriter, WeightWriter

if TYPE_CHECKING:
    import torch

    from infer_engines.lora import Adapter, AdapterWeights, LoraUpdate
    from infer_engines.protocol import Capability, EngineStats
    from infer_engines.weights.forwards import Hook
    from infer_engines.weights.layout import Layout
    from infer_engines.weights.rotary import Frequencies

# Options of `load_engine` that a backend gets only when they are on, so one that lacks them need not know of them.
OPTIONAL_FEATURES = ("deterministic", "draft_model", "num_speculative_tokens")


class Backend(ABC):
    """A backend must set the first three attributes and write the four abstract methods. The rest is optional.

    The checks, `layout`, `frequencies`, `hooks` and a weight writer run on the caller's thread, and all else on the
    engine's. A writer never overlaps a step.
    """

    name: str
    info: ModelInfo
    max_num_seqs: int
    capabilities: frozenset[Capability] = frozenset()  # the engine refuses the others by name
    lacking: Mapping[Capability, str] = MappingProxyType({})  # why it has not got one, or how to get it
    first_update: torch.nn.Module | str | None = None  # a source that must be sent before the first request
    colocated_group: Any = None  # the process group whose ranks each hold a part of this model, and step together
    takes_frequencies = False  # whether it has `set_frequencies`

    @abstractmethod
    def add(self, job: Job) -> None: ...

    @abstractmethod
    def step(self) -> list[Output]:
        """Do a short piece of work. A sample that finishes gives no more outputs."""

    @abstractmethod
    def cancel(self, job_id: int, index: int | None = None) -> None:
        """Forget one sample or a whole job. Every job gets this call at its end, however it ended."""

    @abstractmethod
    def stats(self) -> EngineStats: ...

    def check(self, job: Job) -> None:
        """Raise `UnsupportedError` for a setting that this backend cannot honour."""
        if isinstance(job, GenerateJob) and job.decoding.extras:
            self._refuse(f"apply {min(job.decoding.extras)} from the checkpoint's generation config")

    def check_alive(self) -> None:
        """Raise if it has crashed for good, or a process that does its work has died. It must not wait."""

    def drain(self) -> list[Output]:
        """Finish the work that `step` has left running, and start no more. It comes before each update and sleep."""
        return []

    def flush_cache(self) -> None:
        """Forget every cached prefix."""

    def close(self) -> None:
        """Give back threads, processes and tensors."""

    # For `Capability.WEIGHT_UPDATE`.

    def layout(self) -> Layout:
        self._refuse("name its tensors")

    def check_update(self, names: Collection[str] | None) -> None:
        """Raise if these tensors cannot be written. First called with None, before the source is read."""

    def write_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> int:
        """Copy in some checked tensors, named as in `layout`, also while asleep. Returns the bytes copied."""
        self._refuse("take new weights")

    def weight_writer(self) -> WeightWriter:
        """For one update. Override this in place of `write_weights` if an update has a beginning or an end."""
        return InPlaceWriter(self.write_weights)

    def refresh(self, adapter: Adapter | None = None) -> None:
        """The weights may have changed, or only this adapter's: drop or rebuild all that was made from them."""
        self.flush_cache()

    def set_weight_version(self, version: int) -> None:
        """For a backend that computes ahead of `step`, and so has to set `Token.weight_version` itself."""

    def frequencies(self) -> Frequencies:
        """The rotary frequencies that it computes with."""
        from infer_engines.weights.rotary import configured_frequencies

        return configured_frequencies(self.layout().skeleton)

    # For a backend that runs transformers' own modules.

    @property
    def shared_module(self) -> torch.nn.Module | None:
        """The trainer's, if this backend runs on its very tensors."""
        return None

    def hooks(self) -> list[Hook]:
        """The forward hooks that it has taken over from a trainer's module."""
        return []

    def keep_hooks(self, hooks: Collection[Hook]) -> None:
        """Drop all others. `refresh` follows."""

    def set_frequencies(self, frequencies: Frequencies) -> None:
        """For `takes_frequencies`. `refresh` follows."""
        self._refuse("take rotary frequencies")

    def take_merged(self) -> set[str]:
        """The tensors into which it has merged a LoRA by itself since the last call, as in copying a module."""
        return set()

    def take_lora(self) -> LoraUpdate | None:
        """The one that it has kept apart as it loaded a PEFT model."""
        return None

    # For `Capability.ADAPTERS` and `Capability.WEIGHT_READ_BACK`.

    def check_adapter(self, adapter: AdapterWeights) -> None:
        """Raise `UnsupportedError` for an adapter that this backend cannot keep apart from the base."""

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        """Of the tensors that a request with this adapter would really be computed with."""
        self._refuse("read its weights back")

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        """Of one tensor cast to `dtype`, without any adapter, also while asleep. None if it cannot be read."""
        return None

    # For `Capability.SLEEP`.

    def sleep(self, *, discard: bool) -> None:
        """Called when idle, and possibly when already asleep."""
        self._refuse("sleep")

    def wake_up(self) -> None:
        self._refuse("sleep")

    @property
    def filled_device(self) -> torch.device | None:
        """The one on which its KV cache has taken a trainer's room, as it may in `wake_up`."""
        return None

    def shrink_cache(self) -> None:
        """Give that room back, since the trainer is about to work. Requests may be running."""

    def _refuse(self, action: str) -> NoReturn:
        raise UnsupportedError(f"the {self.name} backend cannot {action}")


def with_adapter(job: Job, adapter: Adapter | None) -> Job:
    """`dataclasses.replace` would give it another id."""
    vars(job := copy.copy(job))["adapter"] = adapter
    return job


def check_options(backend: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuses the options of `load_engine` that this backend does not have."""
    shared = [*(each.name for each in fields(ModelRequest) if each.name != "model"), "replicas", "ray_options"]
    for name in sorted(set(given).difference(known)):
        if name in OPTIONAL_FEATURES:
            raise UnsupportedError(f"the {backend} backend does not support {name}: the native backend does")
        raise UnsupportedError(f"the {backend} backend has no option {name!r}: {name_choices(name, [*known, *shared])}")
