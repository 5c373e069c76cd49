"""Writes vLLM's weights, and reads them back where it keeps them as they were sent."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm import readback, worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.transfer import transfer_for
from infer_engines.errors import WeightSyncError
from infer_engines.weights.faults import abridged
from infer_engines.weights.lora import Lora
from infer_engines.weights.transfer.grouping import Regrouping, Tensors, buckets


class Weights:
    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        self._layout = checkpoint.layout
        self._driver = driver
        self._transfer = transfer_for(driver)
        self._shapes = {name: spec.shape for name, spec in self._layout.specs.items()}
        self._owners = {spec.owner for spec in self._layout.specs.values()}
        self._is_quantised = driver.config.model_config.quantization is not None
        is_whole = not self._is_quantised and driver.config.parallel_config.world_size == 1
        self._readable = driver.on_workers(readback.readable, self._shapes)[0] if is_whole else set()
        self.can_be_read = self._readable >= self._owners

    def check(self, names: Collection[str]) -> None:
        if lacking := sorted(set(Regrouping(self._layout).lacking(names)) - self._readable):
            raise WeightSyncError(
                f"vLLM reloads a block of this model whole, so this partial update also needs {abridged(lacking)}"
            )

    def write(self, weights: Iterable[tuple[str, Tensor]]) -> int:
        regrouping = Regrouping(self._layout)
        self._reload(regrouping.whole_groups(weights))
        if regrouping.unfinished:
            given = [name for group in regrouping.unfinished.values() for name in group]
            self.check(given)
            self._driver.wake_up(weights_only=True)
            [kept] = self._driver.on_workers(readback.read, self._shapes, regrouping.lacking(given))
            self._reload(Regrouping(self._layout).whole_groups(_merged(kept, *regrouping.unfinished.values())))
        return regrouping.bytes

    def fingerprints(self, dtypes: Mapping[str, torch.dtype], loras: Mapping[str, tuple[Lora, ...]]) -> dict[str, int]:
        """Of those among these tensors that can be read."""
        # vLLM may keep a tied tensor under one name only.
        held_as = {name: name if name in self._readable else self._layout.specs[name].owner for name in dtypes}
        wanted = {held: dtypes[name] for name, held in held_as.items() if held in self._readable}
        self._driver.wake_up(weights_only=True)
        found = self._driver.on_workers(readback.fingerprints, self._shapes, wanted, loras)[0]
        return {name: found[held] for name, held in held_as.items() if held in found}

    def close(self) -> None:
        self._transfer.close()

    def _reload(self, groups: Iterator[Tensors]) -> None:
        if (first := next(groups, None)) is None:  # a source that fails at once leaves the engine as it was
            return
        sent: set[str] = set()

        def as_saved(group: Tensors) -> Tensors:
            sent.update(group)
            return self._layout.conversions.as_saved(group)

        self._driver.wake_up(weights_only=True)
        with self._reloading() as not_loaded:
            for bucket in buckets(map(as_saved, itertools.chain([first], groups))):
                self._transfer.send(bucket)
        if sent == self._owners and not self._is_quantised and not_loaded:
            raise WeightSyncError(f"vLLM took every tensor, and loaded none into {abridged(sorted(not_loaded))}")

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[set[str]]:
        not_loaded: set[str] = set()
        self._driver.on_workers(worker.begin_update)
        try:
            self._transfer.start()
            try:
                yield not_loaded
            except BaseException:
                with contextlib.suppress(Exception):
                    self._transfer.finish()
                raise
            self._transfer.finish()
        finally:
            not_loaded.update(*self._driver.on_workers(worker.end_update))


def _merged(*groups: Tensors) -> list[tuple[str, Tensor]]:
    return sorted((pair for group in groups for pair in group.items()), key=lambda pair: pair[0])
