"""Writes vLLM's weights, and reads them back where it keeps them as they were sent."""

import contextlib
from collections.abc import Callable, Collection, Mapping

import torch

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm import worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.transfer import Transfer, transfer_for
from infer_engines.errors import WeightSyncError
from infer_engines.lora import Lora, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.names import abridged
from infer_engines.weights.transfer.grouping import GroupWriter, Tensors, lacking_beside
from infer_engines.weights.transfer.writer import WeightWriter


class Weights:
    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        self._layout = checkpoint.layout
        self._driver = driver
        self._transfer = transfer_for(driver)
        self._shapes = {name: spec.shape for name, spec in self._layout.specs.items()}
        self._owners = {spec.owner for spec in self._layout.specs.values()}
        self._is_quantised = driver.config.model_config.quantization is not None
        is_whole = not self._is_quantised and driver.config.parallel_config.world_size == 1
        self._readable = driver.on_workers(worker.readable, self._shapes)[0] if is_whole else set()
        self.can_be_read = self._readable >= self._owners

    def check(self, names: Collection[str]) -> None:
        if lacking := sorted(set(lacking_beside(names, self._layout)) - self._readable):
            raise WeightSyncError(
                f"vLLM reloads a block of this model whole, so this partial update also needs {abridged(lacking)}"
            )

    def writer(self) -> WeightWriter:
        return _Writer(self._layout, self._driver, self._transfer, self._read_beside)

    def fingerprints(self, dtypes: Mapping[str, torch.dtype], loras: Mapping[str, tuple[Lora, ...]]) -> dict[str, int]:
        """Of those among these tensors that can be read."""
        # vLLM may keep a tied tensor under one name only.
        held_as = {name: name if name in self._readable else self._layout.specs[name].owner for name in dtypes}
        wanted = {held: dtypes[name] for name, held in held_as.items() if held in self._readable}
        self._driver.wake_up(weights_only=True)
        found = self._driver.on_workers(worker.fingerprints, self._shapes, wanted, loras)[0]
        return {name: found[held] for name, held in held_as.items() if held in found}

    def close(self) -> None:
        self._transfer.close()

    def _read_beside(self, names: Collection[str]) -> Tensors:
        """What vLLM holds of the other tensors in the blocks of these."""
        self.check(names)
        self._driver.wake_up(weights_only=True)
        kept: Tensors = self._driver.on_workers(worker.read, self._shapes, lacking_beside(names, self._layout))[0]
        return kept


class _Writer(GroupWriter):
    """One of vLLM's reloads for the whole blocks, and a second for those that a partial update leaves unfinished."""

    def __init__(
        self, layout: Layout, driver: Driver, transfer: Transfer, read_beside: Callable[[Collection[str]], Tensors]
    ) -> None:
        super().__init__(layout)
        self._driver, self._transfer, self._read_beside = driver, transfer, read_beside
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
        is_complete = self.received == {spec.owner for spec in self._layout.specs.values()}
        if is_complete and self._not_loaded and self._driver.config.model_config.quantization is None:
            raise WeightSyncError(f"vLLM took every tensor, and loaded none into {abridged(sorted(self._not_loaded))}")
        copied = self.bytes
        if self.unfinished:
            kept = self._read_beside([name for group in self.unfinished.values() for name in group])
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
