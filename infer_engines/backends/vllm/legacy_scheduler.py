"""The scheduler of vLLM 0.7.3, made safe to preempt. vLLM imports this, by its name."""

import random
from typing import Any

from vllm.core import scheduler


class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
    def restart_requests(self) -> None:
        """Each gives its blocks back and reads its tokens again. The prefix cache cannot be reset before that."""
        while self.running:
            group = self.running.pop()
            self._preempt_by_recompute(group)
            self.waiting.appendleft(group)
        for group in self.waiting:
            self._forget_cache_hits(group.first_seq)

    def keep_from_cache(self) -> None:
        """For the request just added. vLLM computes no logprobs for the part of a prompt that it finds there."""
        sequence = self.waiting[-1].first_seq
        salt = hash(("uncached", sequence.seq_id))
        sequence.extra_hash = lambda: salt

    def free_seq(self, seq: Any) -> None:
        super().free_seq(seq)
        self._forget_cache_hits(seq)

    def _allocate_and_set_running(self, seq_group: Any) -> None:
        sequence = seq_group.first_seq  # only the GPU's runner reports its cache hits
        hits = self.block_manager.get_num_cached_tokens(sequence)
        sequence.data.update_num_cached_tokens(min(hits, sequence.get_prompt_len() - 1))
        super()._allocate_and_set_running(seq_group)

    def _preempt_by_recompute(self, seq_group: Any) -> None:
        super()._preempt_by_recompute(seq_group)
        seq_group.prompt_logprobs = None  # vLLM would append them to those that it has
        params, generated = seq_group.sampling_params, seq_group.first_seq.get_output_len()
        if params.seed is not None and generated:  # it seeds the request again, which would repeat its first noise
            params.seed = random.Random(f"{params.seed} {generated}").getrandbits(63)

    def _forget_cache_hits(self, sequence: Any) -> None:
        """vLLM counts them once, while a request waits, and drops the count only with the request's blocks."""
        tracker = self.block_manager._computed_blocks_tracker
        if sequence.seq_id in tracker._seq_id_to_num_tokens_computed:
            tracker.remove_seq(sequence.seq_id)
