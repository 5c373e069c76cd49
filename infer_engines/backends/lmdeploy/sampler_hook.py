"""Our sampler inside LMDeploy's PyTorch engine.

Its own reports only raw logprobs, has no presence or frequency penalty, and leaves the prompt out of the repetition
penalty. So we sample each step's tokens from its logits, and hand it logits in which no other token has a chance.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.base import Failure, ModelInfo, Token
from infer_engines.backends.lmdeploy.driver import Session
from infer_engines.sampling.sampler import Sample, Sampler


@dataclass(eq=False)
class HookedSample:
    """A sample, which runs ahead of the engine's outputs, and the tokens that those have yet to confirm."""

    session: Session
    sample: Sample
    unconfirmed: deque[Token | Failure] = field(default_factory=deque)
    has_ended: bool = False


class SamplerHook:
    def __init__(self, agent: Any, info: ModelInfo, device: torch.device) -> None:
        self.active: set[HookedSample] = set()
        self._sampler = Sampler(info, device)
        upstream = agent.async_sampling_logits

        async def sample_logits(logits: Tensor, inputs: Any, extra_inputs: Any, sampling_inputs: Any) -> Any:
            if inputs.is_decoding or not inputs.is_chunk or inputs.is_last_chunk:  # or the token is thrown away
                session_ids = [context["session_id"] for context in sampling_inputs.session_ctx]
                chosen = self._choose(logits, zip(session_ids, sampling_inputs.random_offsets.tolist(), strict=True))
                logits = torch.full_like(logits, -torch.inf)
                logits.scatter_(1, torch.tensor(chosen, device=logits.device)[:, None], 0.0)
            return await upstream(logits, inputs, extra_inputs, sampling_inputs)

        agent.async_sampling_logits = sample_logits

    def _choose(self, logits: Tensor, rows: Iterable[tuple[int, int]]) -> list[int]:
        """rows: for each, its session and the position of the token to choose."""
        by_session = {hooked.session.id: hooked for hooked in self.active}
        chosen = [0] * len(logits)  # for scores, and for the step that the engine runs past a sample's end
        due: dict[int, HookedSample] = {}
        for row, (session_id, position) in enumerate(rows):
            if (hooked := by_session.get(session_id)) is None:
                continue
            if position < len(hooked.sample.token_ids):  # it was preempted, and the engine lost this token
                chosen[row] = hooked.sample.token_ids[position]
            elif not hooked.has_ended:
                due[row] = hooked
        if due:
            samples = [hooked.sample for hooked in due.values()]
            outputs = self._sampler.advance(logits if len(due) == len(logits) else logits[list(due)], samples)
            for (row, hooked), output in zip(due.items(), outputs, strict=True):
                hooked.unconfirmed.append(output)
                hooked.has_ended = isinstance(output, Failure) or output.finish_reason is not None
                if isinstance(output, Token):
                    chosen[row] = output.token_id
        return chosen
