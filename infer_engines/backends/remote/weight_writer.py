"""The trainer's end of one update. Until it is committed, closing its stream makes the server give the update up."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.backends.remote.store import RemoteStore
from infer_engines.lora import LoraUpdate, Weight
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.buckets import BucketTransport, BucketWriter, SafetensorsTransport
from infer_engines.weights.transfer.serialization import pack_adapter


@dataclass(frozen=True)
class BucketOptions:
    collective: broadcast.Collective | None  # None for safetensors
    device: torch.device
    bucket_bytes: int


class RemoteWriter(BucketWriter):
    """Of the ranks that read one sharded source together, the first to arrive leads, and the others send nothing."""

    def __init__(
        self,
        transport: HttpTransport,
        request: messages.BeginUpdate,
        layout: Layout,
        options: BucketOptions,
        repeated: Sequence[str] = (),  # read at the commit
        lora: LoraUpdate | None = None,
    ) -> None:
        super().__init__(layout, options.bucket_bytes, options.device)
        self.version: int | None = None  # the server's, once committed
        self._transport, self._request, self._repeated, self._lora = transport, request, repeated, lora
        self._buckets: BucketTransport = SafetensorsTransport()
        self._exits = contextlib.ExitStack()

    def begin(self) -> None:
        transport, collective = self._transport, self._request.collective
        self._opened, self._stream = transport.open(messages.UPDATE, self._request)
        self._exits.callback(self._stream.close)
        if collective and self._opened.leads:
            store = RemoteStore(transport, self._opened.update)
            self._buckets = broadcast.BroadcastTransport(
                collective, store, broadcast.SENDER, self._stream.address, self._device, transport.timeout
            )
            self._exits.callback(self._buckets.close)
        if self._opened.leads:
            if self._lora is not None:
                self.post(pack_adapter(self._lora.adapter))
            self._stream.read(messages.Reply)  # the server has dealt with the requests in flight

    def write(self, weight: Weight) -> None:
        if self._opened.leads:
            super().write(weight)

    def send(self, bucket: list[Weight]) -> None:
        self._buckets.send(bucket, self.post)

    def post(self, data: bytes) -> None:
        if self._opened.leads:
            self._transport.call(messages.bucket_of(self._opened.update), data)

    def commit(self) -> int:
        with self._exits:
            if self._opened.leads:
                self.flush()
                base = self._lora.base if self._lora else {}
                commit = messages.Commit(update=self._opened.update, repeated=[*self._repeated], base=base)
                self._transport.call(messages.COMMIT, commit)
            result = self._stream.read(messages.UpdateResult)
        self.version = result.version
        return result.bytes

    def abort(self) -> None:
        self._exits.close()
