"""Runs the spans of a step through the model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.native.attention.interface import (
    AttentionKernel,
    KernelAttention,
    PagedAttention,
    use_paged_attention_,
)
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.attention.metadata import BatchMetadata, Packer
from infer_engines.backends.native.attention.reference import ReferenceAttention
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.scheduler import Scheduler, Span
from infer_engines.backends.native.state import mixers
from infer_engines.backends.native.state.layout import StateLayout
from infer_engines.backends.native.state.scheduler import StatefulScheduler
from infer_engines.backends.native.window_blocks import WindowBlocks
from infer_engines.models.time_steps import limit_time_steps_

TILE_QUERIES = 64


class Runner:
    """Without a kernel, attention is plain PyTorch."""

    def __init__(self, cache: KVCache, kernel: AttentionKernel | None = None) -> None:
        self.cache = cache
        self.kernel = kernel
        self.replays = 0  # of graphs
        self.tile_tokens = max(
            TILE_QUERIES // max((shape.heads // shape.kv_heads for shape in cache.shapes), default=1), 1
        )
        self.drop_block_tables()

    def drop_block_tables(self) -> None:
        """Those of the steps without a graph. The next allocates them again, on its stream."""
        self.packer = Packer(self.cache, self.tile_tokens)

    def run(self, view: Any, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        """The logits of each span from its `logits_from` on, laid end to end. The next run may overwrite them.

        It should not wait for the device, which may still be computing the `drawn` ids of the step before.
        """
        with self.advancing_states(spans):
            return self.forward(view, spans, self.packer.pack(spans).feed_(drawn))

    def run_with_images(self, view: Any, spans: Sequence[Span], drawn: Tensor | None = None) -> Tensor:
        """As `run`, for spans of which some reach into their prompts' images."""
        batch = self.packer.pack(spans).feed_(drawn)
        embeddings = view.get_input_embeddings()(batch.token_ids[None].long())[0]
        images = [span.sequence.images for span in spans]
        axes = max(len(each.positions) for each in images if each)
        positions = batch.rotary_positions.long().repeat(axes, 1)
        row = 0
        for span, each in zip(spans, images, strict=True):
            if each and span.start < each.end:
                each.write_(embeddings[row:], positions[:, row:], span.start, span.end)
            row += span.end - span.start
        inputs = {"inputs_embeds": embeddings[None], "position_ids": positions[:, None] if axes > 1 else positions}
        with self.advancing_states(spans):
            return _logits(view, self.attention(spans, batch), inputs, batch.logit_rows)

    @contextlib.contextmanager
    def advancing_states(self, spans: Sequence[Span], rows: int | None = None) -> Iterator[bool]:
        """Around one forward pass. Yields whether it may be padded to a graph's `rows`, for which states need room."""
        if (states := self.cache.states) is None:
            yield rows is not None
            return
        states.begin(spans)
        decoding = [span.state for span in spans if mixers.decodes(span)]
        if rows is None or not states.move_to_front(decoding, rows):
            rows = None
            states.move_to_front(decoding, len(decoding))
        with mixers.StateBatch(states, spans, rows or len(decoding), for_graph=rows is not None).current():
            yield rows is not None
        states.end(spans)

    def forward(self, view: Any, spans: Sequence[Span], batch: BatchMetadata) -> Tensor:
        attention = self.attention(spans, batch)
        return forward(view, attention, batch.token_ids, batch.rotary_positions, batch.logit_rows)

    def attention(self, spans: Sequence[Span], batch: BatchMetadata) -> PagedAttention:
        if self.kernel is None:
            return ReferenceAttention(spans, batch, self.cache)
        return KernelAttention(self.kernel, batch, self.cache)

    def release_weights(self) -> None:
        """Let go of all that refers to the weights, which are about to move or be freed."""


def prepare_for_batches_(view: Any, states: StateLayout | None, use_kernels_: Callable[[Any], object]) -> Any:
    """Makes a view take a packed row. A kernel binds a module as it is, so the order of these steps matters."""
    use_paged_attention_(view)
    if states:
        limit_time_steps_(view)
        mixers.keep_own_attention_(view, states)
    use_kernels_(view)
    if states:
        mixers.split_at_mixers_(view, states)
    return view


def scheduler_for(cache: KVCache, max_num_seqs: int, max_batch_tokens: int) -> Scheduler:
    allocator = BlockAllocator(cache.num_blocks, BLOCK_SIZE)
    window = cache.window and WindowBlocks(cache.window, allocator, cache.window_blocks_for)
    limits = allocator, max_num_seqs, max_batch_tokens, window
    if cache.states is None:
        return Scheduler(*limits)
    return StatefulScheduler(*limits, cache.states.rows_for, grows=bool(cache.states.layout.unpaged))


@contextlib.contextmanager
def inference_on(device: torch.device) -> Iterator[None]:
    """For a forward pass that must be the same on any thread, whatever gradients or autocast its caller has on."""
    with torch.inference_mode(), devices.activate(device), torch.autocast(device.type, enabled=False):
        yield


def forward(view: Any, attention: PagedAttention, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
    """[len(logit_rows), vocab]"""
    input_ids = token_ids[None].long()
    mask = torch.ones_like(input_ids)  # unused, but some models warn of pad ids without it
    inputs = {"input_ids": input_ids, "position_ids": positions[None].long(), "attention_mask": mask}
    return _logits(view, attention, inputs, logit_rows)


def _logits(view: Any, attention: PagedAttention, inputs: dict[str, Tensor], logit_rows: Tensor) -> Tensor:
    output = view(
        **inputs | mixers.mask_arguments(),
        use_cache=False,
        return_dict=True,
        # Always a tensor: given a count, Gemma 4 drops the other tokens before its last layers.
        logits_to_keep=(logit_rows if len(logit_rows) else logit_rows.new_zeros(1)).long(),
        paged_attention=attention,
    )
    logits: Tensor = output.logits[0, : len(logit_rows)]
    return logits
