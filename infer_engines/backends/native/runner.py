"""Runs the spans of a step through the model."""

from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.native.attention import IMPLEMENTATION, Attender, KVCache, PagedBatch, attention_forward
from infer_engines.backends.native.scheduler import Span


def use_paged_attention_(view: Any) -> Any:
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    view.config._attn_implementation = IMPLEMENTATION
    return view


def forward(view: Any, attender: Attender, token_ids: list[int], positions: list[int], logit_rows: list[int]) -> Tensor:
    """[len(logit_rows), vocab]"""
    input_ids, position_ids = torch.tensor([[token_ids], [positions]], device=view.device)
    output = view(
        input_ids=input_ids,
        position_ids=position_ids,
        attention_mask=torch.ones_like(input_ids),  # unused, but some models warn of pad ids without it
        use_cache=False,
        return_dict=True,
        logits_to_keep=torch.tensor(logit_rows or [0], device=view.device),
        attender=attender,
    )
    logits: Tensor = output.logits[0]
    return logits if logit_rows else logits[:0]


def run_spans(view: Any, cache: KVCache, spans: list[Span]) -> Tensor:
    """The logits of each span from its `logits_from` on, laid end to end."""
    token_ids: list[int] = []
    logit_rows: list[int] = []
    for span in spans:
        token_ids += span.sequence.token_ids[span.start : span.end]
        logit_rows += range(len(token_ids) - (span.end - span.logits_from), len(token_ids))
    batch = PagedBatch(spans, cache)
    return forward(view, batch, token_ids, batch.positions, logit_rows)
