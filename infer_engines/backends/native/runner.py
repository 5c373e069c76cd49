"""Runs the spans of a step through the model."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import Attender, KVCache
from infer_engines.backends.native.attention.metadata import PackedSpans, pack
from infer_engines.backends.native.attention.reference import PlainAttender
from infer_engines.backends.native.scheduler import Span
from infer_engines.backends.native.vision.image_embeddings import Sight

_TILE_QUERIES = 64
_NO_WINDOW = 2**30


class AttentionKernel(Protocol):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        layer: int,
        packed: PackedSpans,
        window: int,
        scale: float,
        softcap: float,
    ) -> Tensor:
        """Stores the keys and values, then attends. Shapes are `Attender`'s, and a `softcap` of 0 is none."""


class Runner:
    """Without a kernel, attention is plain PyTorch."""

    def __init__(self, cache: KVCache, kernel: AttentionKernel | None = None) -> None:
        self.cache = cache
        self.kernel = kernel
        self.tile_tokens = max(_TILE_QUERIES // max(shape.heads // shape.kv_heads for shape in cache.shapes), 1)

    def run(self, view: Any, spans: Sequence[Span], *, is_adapted: bool = False) -> Tensor:
        """The logits of each span from its `logits_from` on, laid end to end. The next run may overwrite them."""
        return self.forward(view, spans, pack(spans, self.tile_tokens, self.cache.device))

    def run_with_images(self, view: Any, spans: Sequence[Span], sights: Sequence[Sight | None]) -> Tensor:
        """As `run`, for spans of which some reach into their prompts' images."""
        packed = pack(spans, self.tile_tokens, self.cache.device)
        embeddings = view.get_input_embeddings()(packed.token_ids[None].long())[0]
        axes = max(len(sight.positions) for sight in sights if sight)
        positions = packed.rotary_positions.long().repeat(axes, 1)
        row = 0
        for span, sight in zip(spans, sights, strict=True):
            if sight:
                sight.write_(embeddings[row:], positions[:, row:], span.start, span.end)
            row += span.end - span.start
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[:, None] if axes > 1 else positions}
        return _logits(view, self.attender(spans, packed), inputs, packed.logit_rows)

    def forward(self, view: Any, spans: Sequence[Span], packed: PackedSpans) -> Tensor:
        attender = self.attender(spans, packed)
        return forward(view, attender, packed.token_ids, packed.rotary_positions, packed.logit_rows)

    def attender(self, spans: Sequence[Span], packed: PackedSpans) -> Attender:
        if self.kernel is None:
            return PlainAttender(spans, packed, self.cache)
        return _KernelAttender(self.kernel, packed, self.cache)

    def release_weights(self) -> None:
        """Let go of all that refers to the weights, which are about to move or be freed."""


@contextlib.contextmanager
def inference_on(device: torch.device) -> Iterator[None]:
    """For a forward pass that must be the same on any thread, whatever gradients or autocast its caller has on."""
    with torch.inference_mode(), devices.activate(device), torch.autocast(device.type, enabled=False):
        yield


def forward(view: Any, attender: Attender, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
    """[len(logit_rows), vocab]"""
    input_ids = token_ids[None].long()
    mask = torch.ones_like(input_ids)  # unused, but some models warn of pad ids without it
    inputs = {"input_ids": input_ids, "position_ids": positions[None].long(), "attention_mask": mask}
    return _logits(view, attender, inputs, logit_rows)


def _logits(view: Any, attender: Attender, inputs: dict[str, Tensor], logit_rows: Tensor) -> Tensor:
    output = view(
        **inputs,
        use_cache=False,
        return_dict=True,
        logits_to_keep=logit_rows.long() if len(logit_rows) else 1,
        attender=attender,
    )
    logits: Tensor = output.logits[0, : len(logit_rows)]
    return logits


class _KernelAttender:
    def __init__(self, kernel: AttentionKernel, packed: PackedSpans, cache: KVCache) -> None:
        self._kernel = kernel
        self._packed = packed
        self._cache = cache
        self._layers = count()

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        shape, tokens = self._cache.shapes[layer], self._packed.slots.shape[0]
        # A kernel takes bare addresses, so nothing else would notice a tensor of another shape.
        sizes = (1, shape.heads, tokens, shape.key_dim), (1, shape.kv_heads, tokens, shape.key_dim)
        if (query.shape, key.shape) != sizes or value.shape != (1, shape.kv_heads, tokens, shape.value_dim):
            raise ValueError(f"layer {layer} attends with other shapes than it did at load")
        dtype = shape.dtype
        window = min(options.get("sliding_window") or _NO_WINDOW, _NO_WINDOW)
        scale, softcap = options.get("scaling") or shape.key_dim**-0.5, options.get("softcap") or 0.0
        heads = _dense(query, dtype), _dense(key, dtype), _dense(value, dtype)
        output = self._kernel(*heads, self._cache, layer, self._packed, window, scale, softcap)
        return output if value.dtype is dtype else output.to(value.dtype)


def _dense(heads: Tensor, dtype: torch.dtype) -> Tensor:
    return heads if heads.dtype is dtype and heads.stride(3) == 1 else heads.to(dtype).contiguous()
