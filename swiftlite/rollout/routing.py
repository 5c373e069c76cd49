"""Routing replay for a batch of rollouts."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.routing.records import Record
from infer_engines.routing.replay import layers_to_replay, replaying
from swiftlite.rollout.batches import RolloutBatch


def replay_routing(model: nn.Module, batch: RolloutBatch) -> AbstractContextManager[None]:
    """A context in which the model's forward and backward passes send each token to the experts that the engine chose.

    A pass may have any of the batch's rows. The experts' weights come from the model's own routers.
    """
    if not isinstance(model, nn.Module):
        raise checks.refusal("model", "a torch module", model)
    if not isinstance(batch, RolloutBatch):
        raise checks.refusal("batch", "a RolloutBatch", batch)
    layers_to_replay(model)
    if batch.routed_experts is None:
        raise InvalidRequestError("the batch has no routed_experts: sample it with return_routed_experts=True")
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1).cpu()
    if batch.routed_experts.ndim != 4 or batch.routed_experts.shape[:2] != input_ids.shape:
        raise InvalidRequestError(
            f"the batch has ids of shape {[*input_ids.shape]}, so its routed_experts must have that shape, then "
            f"layers and top_k, and not {[*batch.routed_experts.shape]}"
        )
    records = []
    for token_ids, mask, experts in zip(input_ids, batch.attention_mask.cpu(), batch.routed_experts, strict=True):
        start = int(mask.argmax())
        tokens = slice(start, start + int(mask.sum()))
        records.append(Record(token_ids[tokens], experts[tokens]))
    return replaying(model, records)
