"""A batch's sampling settings as tensors, which are sent once and serve until the batch changes."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.sampling import gumbel
from infer_engines.sampling.jobs import Decoding
from infer_engines.sampling.samples import Sample

MIN_TEMPERATURE = 1e-30  # float32 would round a smaller one to zero


class Settings:
    """The kernels read `reals` and `integers` by the order of their columns."""

    def __init__(self, samples: Sequence[Sample], vocab: int, device: torch.device) -> None:
        self.decodings = [sample.job.decoding for sample in samples]
        self.device = device
        self.steps = 0  # since the positions were sent
        self._vocab = vocab
        self._keys = [(gumbel.signed(sample.job.seed), sample.index, len(sample.token_ids)) for sample in samples]

    @cached_property
    def reals(self) -> Tensor:
        """[rows, 4]: temperature, top_p, min_p, and the logprobs' temperature, which is 0 in the mode `sampled`."""
        rows = [(_temperature(each), each.top_p, each.min_p, _logprobs_temperature(each)) for each in self.decodings]
        return devices.send(rows, self.device, torch.float32)

    @cached_property
    def integers(self) -> Tensor:
        """[rows, 5]: seed, sample index, position, top_k or 0, and whether the row is greedy."""
        rows = [(*key, self._top_k(each), each.greedy) for key, each in zip(self._keys, self.decodings, strict=True)]
        return devices.send(rows, self.device, torch.long)

    def noise_keys(self) -> Tensor:
        """[rows, 3]. They stay on the host for a device that cannot make the noise."""
        keys = self.integers[:, :3] if devices.has_float64(self.device) else self._host_keys
        return torch.cat([keys[:, :2], keys[:, 2:] + self.steps], 1)

    @cached_property
    def greedy_rows(self) -> Tensor | None:
        return self._rows(lambda decoding: decoding.greedy)

    @cached_property
    def top_k_rows(self) -> Tensor | None:
        return self._rows(self._top_k)

    @cached_property
    def top_p_rows(self) -> Tensor | None:
        return self._rows(lambda decoding: decoding.top_p < 1)

    @cached_property
    def mask_rows(self) -> Tensor | None:
        return self._rows(lambda decoding: decoding.return_sampling_mask)

    @cached_property
    def largest_top_k(self) -> int:
        return max(map(self._top_k, self.decodings))

    @cached_property
    def most_top_logprobs(self) -> int:
        return min(max(decoding.top_logprobs for decoding in self.decodings), self._vocab)

    @cached_property
    def scales(self) -> bool:
        return any(_temperature(decoding) != 1 for decoding in self.decodings)

    @cached_property
    def truncates(self) -> bool:
        return any(decoding.truncates for decoding in self.decodings)

    @cached_property
    def logprobs_temperatures(self) -> set[float]:
        return {*map(_logprobs_temperature, self.decodings)}

    @cached_property
    def _host_keys(self) -> Tensor:
        return torch.tensor(self._keys, device="cpu")

    def _rows(self, test: Callable[[Decoding], object]) -> Tensor | None:
        rows = [row for row, decoding in enumerate(self.decodings) if test(decoding)]
        return devices.send(rows, self.device, torch.long) if rows else None

    def _top_k(self, decoding: Decoding) -> int:
        return decoding.top_k if decoding.top_k < self._vocab else 0


def _temperature(decoding: Decoding) -> float:
    return max(decoding.temperature or 1.0, MIN_TEMPERATURE)


def _logprobs_temperature(decoding: Decoding) -> float:
    if decoding.logprobs_mode == "temperature":
        return _temperature(decoding)
    return 1.0 if decoding.logprobs_mode == "raw" else 0.0
