"""Keeps what is costly to make from an image."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


V = TypeVar("V", bound=_Sized)


class SharedCache(Generic[V]):
    """Has each value that is still in use anywhere, and the most recent others up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._making: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._alive: WeakValueDictionary[Hashable, V] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, V] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        """Threads that ask for one key at once wait for the first."""
        with self._lock:
            making = self._making.setdefault(key, threading.Lock())
        with making:
            value = self.find(key) or make()
            self.put(key, value)
            return value

    def find(self, key: Hashable) -> V | None:
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
            return self._alive.get(key)

    def put(self, key: Hashable, value: V) -> None:
        with self._lock:
            if key not in self._recent:
                self._alive[key] = self._recent[key] = value
                self._bytes += value.nbytes
            while self._bytes > self._limit:
                self._bytes -= self._recent.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        with self._lock:
            self._alive.clear()
            self._recent.clear()
            self._bytes = 0
