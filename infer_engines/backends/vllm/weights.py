"""Writes vLLM's weights, and reads them back where it keeps them as they were sent."""

import contextlib
from collections.abc import Collection, Mapping

import torch

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm import worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.transfer import transfer_for
from infer_engines.errors import WeightSyncError
from infer_engines.lora import Lora, Weight
from infer_engines.weights.names import abridged
from infer_engines.weights.transfer.grouping import GroupWriter, Tensors, lacking_beside


class Weights:
    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        self.layout = checkpoint.layout
        self.driver = driver
        self.transfer = transfer_for(driver)
        self._shapes = {name: spec.shape for name, spec in self.layout.specs.items()}
        self.owners = {spec.owner for spec in self.layout.specs.values()}
        self.is_quantised = driver.config.model_config.quantization is not None
        is_whole = not self.is_quantised and driver.config.parallel_config.world_size == 1
        self._readable = driver.on_workers(worker.readable, self._shapes)[0] if is_whole else set()
        self.can_be_read = self._readable >= self.owners

    def check(self, names: Collection[str]) -> None:
        if lacking := sorted(set(lacking_beside(names, self.layout)) - self._readable):
            raise WeightSyncError(
                f"vLLM reloads a block of this model whole, so this partial update also needs {abridged(lacking)}"
            )

    def fingerprints(self, dtypes: Mapping[str, torch.dtype], loras: Mapping[str, tuple[Lora, ...]]) -> dict[str, int]:
        """Of those among these tensors that can be read."""
        # vLLM may keep a tied tensor under one name only.
        held_as = {name: name if name in self._readable else self.layout.specs[name].owner for name in dtypes}
        wanted = {held: dtypes[name] for name, held in held_as.items() if held in self._readable}
        self.driver.wake_up(weights_only=True)
        found = self.driver.on_workers(worker.fingerprints, self._shapes, wanted, loras)[0]
        return {name: found[held] for name, held in held_as.items() if held in found}

    def read_beside(self, names: Collection[str]) -> Tensors:
        """What vLLM holds of the other tensors in the blocks of these."""
        self.check(names)
        self.driver.wake_up(weights_only=True)
        kept: Tensors = self.driver.on_workers(worker.read, self._shapes, lacking_beside(names, self.layout))[0]
        return kept


class Writer(GroupWriter):
    """One of vLLM's reloads for the whole blocks, and a second for those that a partial update leaves unfinished."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.layout)
        self._weights, self._driver, self._transfer = weights, weights.driver, weights.transfer
        self._reload: contextlib.ExitStack | None = None
        self._not_loaded: set[str] = set()

    def send(self, bucket: Tensors) -> None:
        if self._reload is None:
            self._driver.wake_up(weights_only=True)
            self._driver.on_workers(worker.begin_update)
            self._reload = contextlib.ExitStack()
            self._reload.callback(lambda: self._not_loaded.update(*self._driver.on_workers(worker.end_update)))
            self._transfer.start()
            self._reload.callback(self._transfer.finish)
        self._transfer.send(bucket)

    def commit(self) -> int:
        self._end_reload()
        if self.received == self._weights.owners and self._not_loaded and not self._weights.is_quantised:
            raise WeightSyncError(f"vLLM took every tensor, and loaded none into {abridged(sorted(self._not_loaded))}")
        copied = self.bytes
        if self.unfinished:
            kept = self._weights.read_beside([name for group in self.unfinished.values() for name in group])
            for name in sorted(kept):
                self.write(Weight(name, kept[name]))
            self._end_reload()
        return copied

    def abort(self) -> None:
        if self._reload is not None:
            with contextlib.suppress(Exception):  # the error that ended the update is the one to raise
                self._reload.close()

    def _end_reload(self) -> None:
        self.flush()
        if self._reload is not None:
            self._reload.close()
            self._reload = None
