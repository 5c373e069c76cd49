"""`InferEngine`: what every engine does, whichever backend is under it."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, TypeGuard, overload, runtime_checkable

if TYPE_CHECKING:
    from os import PathLike

    from torch import Tensor, nn
    from transformers import GenerationConfig, PreTrainedTokenizerBase

    from infer_engines.errors import SwiftliteError
    from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig, RequestLike
    from infer_engines.responses import InferChunk, InferResponse, TokenLogprob

InFlight = Literal["wait", "abort", "keep"]
Configs: TypeAlias = "RequestConfig | Iterable[RequestConfig] | None"
WeightSource: TypeAlias = "nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | str | PathLike[str]"


class Capability(StrEnum):
    STREAMING = auto()
    ABORT = auto()
    SEED = auto()
    LOGPROBS_RAW = auto()
    LOGPROBS_TEMPERATURE = auto()
    LOGPROBS_SAMPLED = auto()
    LOGIT_BIAS = auto()
    CONSTRAINTS = auto()
    REASONING_BUDGET = auto()
    SAMPLING_MASK = auto()
    ROUTED_EXPERTS = auto()
    SCORE = auto()
    SCORE_TOP_LOGPROBS = auto()
    IMAGES = auto()
    ADAPTERS = auto()
    BEAM_SEARCH = auto()
    WEIGHT_UPDATE = auto()
    WEIGHT_READ_BACK = auto()
    SLEEP = auto()


@dataclass(frozen=True)
class SyncReport:
    version: int
    tensors: int  # of the engine's, now equal to the source's; tied ones count once
    bytes: int  # copied: 0 when the engine shares the source's tensors
    seconds: float
    skipped: tuple[str, ...] = ()  # in the source, but derived from the config or unused by the model
    missing: tuple[str, ...] = ()  # left as they were by a partial update


@dataclass(frozen=True)
class EngineStats:
    """`running` and `waiting` count sequences, so a request with `n=8` is eight."""

    running: int
    waiting: int
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    preemptions: int = 0
    forward_passes: int = 0  # of the native backend since its load
    graph_replays: int = 0  # those of them that a graph has served
    draft_tokens: int = 0  # proposed by speculative decoding since the load
    accepted_tokens: int = 0  # those of them that the model kept

    @property
    def acceptance_rate(self) -> float | None:
        """The share of draft tokens that the model kept, or None before the first draft."""
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else None


class Stream(Protocol):
    """A request's chunks, for `for` or `async for`. Closing or dropping it stops the work."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> InferChunk: ...
    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> InferChunk: ...
    def close(self) -> None: ...
    async def aclose(self) -> None: ...


@runtime_checkable
class InferEngine(Protocol):
    """Safe to call from any thread and any event loop. Concurrent calls share batches."""

    @property
    def model_name(self) -> str: ...

    @property
    def backend_name(self) -> str:
        """What really runs the model, which is `transformers` after a fallback from `native`."""

    @property
    def max_model_len(self) -> int:
        """The context: the most tokens that a prompt and its answer can have together."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def generation_config(self) -> GenerationConfig:
        """The checkpoint's, which fills what a `RequestConfig` leaves unset."""

    @property
    def vision(self) -> Any:
        """The `Vision` with which the rollouts prepare images as the engine does, or None for a text model."""

    @property
    def capabilities(self) -> frozenset[Capability]: ...

    @property
    def deterministic(self) -> bool:
        """Whether a request's bits are the same in any batch. For a remote engine, it is as the server was started."""

    @property
    def weight_version(self) -> int: ...

    @property
    def shares_weights(self) -> bool: ...

    @property
    def server_id(self) -> str | None:
        """The same for all engines that are clients of one server process, and None for any other engine."""

    @overload
    def infer(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[InferResponse]: ...

    @overload
    def infer(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool,
    ) -> list[InferResponse | SwiftliteError]: ...

    def infer(self, requests: Iterable[RequestLike], config: Configs = None, **options: Any) -> list[Any]:
        """Responses in order, for one config or one a request. `return_exceptions` puts errors in their place."""

    @overload
    def infer_iter(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        ordered: bool = True,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: Literal[False] = False,
    ) -> Generator[InferResponse, None, None]: ...

    @overload
    def infer_iter(
        self,
        requests: Iterable[RequestLike],
        config: Configs = None,
        *,
        ordered: bool = True,
        adapter_request: AdapterRequest | None = None,
        use_tqdm: bool | None = None,
        return_exceptions: bool,
    ) -> Generator[InferResponse | SwiftliteError, None, None]: ...

    def infer_iter(
        self, requests: Iterable[RequestLike], config: Configs = None, **options: Any
    ) -> Generator[Any, None, None]:
        """`infer` over a lazy iterable, in bounded memory. Unordered, responses come as they finish."""

    async def infer_async(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> InferResponse:
        """One response. Cancelling the call stops the work."""

    def stream(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        """Chunks that add up to the unstreamed response."""

    def stream_async(
        self,
        request: RequestLike,
        config: RequestConfig | None = None,
        *,
        adapter_request: AdapterRequest | None = None,
    ) -> Stream:
        """`stream`, for `async for`."""

    @overload
    def score(
        self,
        sequences: Iterable[Sequence[int] | InferRequest],
        *,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        top_logprobs: None = None,
        adapter_request: AdapterRequest | None = None,
    ) -> list[list[float]]: ...

    @overload
    def score(
        self,
        sequences: Iterable[Sequence[int] | InferRequest],
        *,
        start: int | Iterable[int] = 1,
        temperature: float = 1.0,
        top_logprobs: int,
        adapter_request: AdapterRequest | None = None,
    ) -> list[list[TokenLogprob]]: ...

    def score(self, sequences: Iterable[Sequence[int] | InferRequest], **options: Any) -> list[list[Any]]:
        """For each sequence, the logprobs of its ids from `start` on. With `top_logprobs`, entries like a choice's."""

    def abort(self, request_id: str | None = None) -> None:
        """End one request, or all. Each returns with reason `abort` and keeps its tokens."""

    def update_weights(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
        merge_lora: bool | None = None,
    ) -> SyncReport:
        """Load a trainer's weights in place. Requests under way finish first, are aborted, or carry on afterwards."""

    async def update_weights_async(
        self,
        source: WeightSource,
        *,
        partial: bool = False,
        in_flight: InFlight = "wait",
        adapter: str | None = None,
        version: int | None = None,
        merge_lora: bool | None = None,
    ) -> SyncReport:
        """`update_weights`, off the event loop.

        Cancelled before its first write, the update never lands. After that, it ends before the cancellation is raised.
        """

    def mismatched_weights(self, source: WeightSource, *, adapter_request: AdapterRequest | None = None) -> list[str]:
        """The names whose tensors differ between the source and the engine, or that only one of them has."""

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache and offload the weights (level 1) or discard them (level 2)."""

    def wake_up(self) -> None:
        """Undo `sleep`. After level 2, generating also needs a complete `update_weights`."""

    def flush_cache(self) -> None:
        """Forget every cached prefix."""

    def stats(self) -> EngineStats:
        """The load right now."""

    def close(self) -> None:
        """Abort what is under way, and give back threads and tensors."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exc_info: object) -> None: ...


def is_engine(value: object) -> TypeGuard[InferEngine]:
    """Tells an engine from a model or a path. `isinstance` would refuse a wrapper that forwards only what it needs."""
    return callable(getattr(value, "infer", None)) and hasattr(value, "capabilities")
