"""The sampler's kernels in Triton. One program draws for a whole row, so no sum depends on the rest of the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda.alignment import aligned
from infer_engines.sampling import gumbel, kernels
from infer_engines.sampling.kernels import Picks, SamplingKernels
from infer_engines.sampling.settings import Settings

_CHUNK = 4096  # logits that a program holds at a time
_BLOCK = tl.constexpr(gumbel.BLOCK)
_NOT_FINITE, _RULED_OUT = tl.constexpr(kernels.NOT_FINITE), tl.constexpr(kernels.RULED_OUT)
_INF = tl.constexpr(float("inf"))


class TritonSampling(SamplingKernels):
    def __init__(self, *, invariant: bool = False) -> None:
        self._invariant = invariant

    def rows_at_a_time(self, logits: Tensor) -> int:
        return len(logits)

    def penalize_(self, logits: Tensor, counts: Tensor, rows: Tensor, slots: Tensor, penalties: Tensor) -> None:
        vocab = logits.shape[1]
        penalize_kernel[len(rows), triton.cdiv(vocab, _CHUNK)](
            logits, counts, rows, slots, penalties, vocab, CHUNK=_CHUNK, num_warps=8
        )

    def draw(self, logits: Tensor, restricted: Tensor, unsampleable: Tensor | None, settings: Settings) -> Picks:
        rows, vocab = logits.shape
        is_plain = restricted is logits and unsampleable is None
        if self._invariant:  # another row's penalty would bring another dtype and branch, and so other machine code
            logits, restricted, is_plain = aligned(logits), aligned(restricted.float()), False
        token_ids = logits.new_empty(rows, dtype=torch.long)
        results = logits.new_empty(3, rows, dtype=torch.float32)
        masses = results.new_empty(rows, triton.cdiv(vocab, gumbel.BLOCK))
        banned = logits.new_zeros(vocab, dtype=torch.bool) if unsampleable is None else unsampleable  # one compilation
        draw_kernel[(rows,)](
            *(logits, restricted, banned, settings.reals, settings.integers, token_ids, results, masses),
            *(settings.steps, rows, vocab, int(is_plain)),
            CHUNK=_CHUNK,
            num_warps=16,
        )
        return Picks(token_ids, *results)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def penalize_kernel(logits, counts, rows, slots, penalties, vocab, CHUNK: tl.constexpr):
    task, ids = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    repetition = tl.load(penalties + 3 * task)
    presence, frequency = tl.load(penalties + 3 * task + 1), tl.load(penalties + 3 * task + 2)
    seen = tl.load(counts + tl.load(slots + task) * vocab + ids, ids < vocab, 0)
    cells = logits + tl.load(rows + task) * vocab + ids
    x = tl.load(cells, seen > 0, 0.0)
    x = tl.where(x < 0, x * repetition, _divided(x, repetition))
    tl.store(cells, tl.where(seen > 1, x - (presence + frequency * (seen >> 1).to(tl.float32)), x), seen > 0)


@triton.jit(do_not_specialize=["steps", "rows", "is_plain"])
def draw_kernel(
    logits, restricted, banned, reals, integers, token_ids, results, masses, steps, rows, vocab, is_plain,
    CHUNK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, restricted = logits + row * vocab, restricted + row * vocab
    reals, integers, masses = reals + 4 * row, integers + 5 * row, masses + row * tl.cdiv(vocab, _BLOCK)
    temperature, logprobs_temperature = tl.load(reals), tl.load(reals + 3)

    largest, token_id = _largest(restricted, banned, vocab, CHUNK)
    floor = _floor(restricted, banned, vocab, largest, reals, tl.load(integers + 3), CHUNK)
    log_sum = _log_sum(restricted, banned, vocab, largest, temperature, floor, masses, CHUNK)
    tl.debug_barrier()  # other threads read the masses
    if tl.load(integers + 4) == 0:
        state = _mix(tl.load(integers).to(tl.uint64, bitcast=True))
        state = _mix(state ^ tl.load(integers + 1).to(tl.uint64, bitcast=True))
        state = _mix(state ^ (tl.load(integers + 2) + steps).to(tl.uint64, bitcast=True))
        ids = _draw_block(masses, tl.cdiv(vocab, _BLOCK), state) * _BLOCK + tl.arange(0, _BLOCK)
        x = _scaled(_load(restricted, banned, ids, vocab), largest, temperature)
        scores = tl.where(x >= floor, x - _top(largest, temperature), -_INF) + _noise(state, ids % _BLOCK)
        token_id = tl.min(tl.where(scores == tl.max(scores), ids, vocab))
    token_id = tl.minimum(token_id, vocab - 1)  # in a row that fails
    chosen = tl.load(restricted + token_id).to(tl.float32)

    is_finite = tl.abs(largest) < _INF
    is_sampled = (is_plain != 0) & (floor == -_INF) & (logprobs_temperature == temperature)
    if is_finite & (logprobs_temperature != 0) & (is_sampled == 0):
        temperature, chosen = logprobs_temperature, tl.load(logits + token_id).to(tl.float32)
        largest = _largest(logits, None, vocab, CHUNK)[0]
        log_sum = _log_sum(logits, None, vocab, largest, temperature, -_INF, None, CHUNK)
    if tl.abs(largest) == _INF:
        token_id = tl.where(tl.abs(_largest(logits, None, vocab, CHUNK)[0]) < _INF, _RULED_OUT, _NOT_FINITE)
    tl.store(token_ids + row, token_id)
    tl.store(results + row, _divided(chosen - largest, temperature) - log_sum)
    tl.store(results + rows + row, log_sum)
    tl.store(results + 2 * rows + row, floor)


@triton.jit
def _load(logits, banned, ids, vocab):
    x = tl.load(logits + ids, ids < vocab, 0.0).to(tl.float32)
    if banned is not None:
        x = tl.where(tl.load(banned + ids, ids < vocab, 0) != 0, -_INF, x)
    return tl.where(ids < vocab, x, -_INF)


@triton.jit
def _divided(x, divisor):
    """Rounded as torch does it. Triton's `/` is approximate."""
    x, divisor = tl.broadcast(x, divisor)
    return tl.div_rn(x, divisor)


@triton.jit
def _scaled(x, largest, temperature):
    """As `filters.scaled`."""
    if temperature != 1:
        x = _divided(x - largest, temperature)
    return x


@triton.jit
def _top(largest, temperature):
    """The largest logit, scaled."""
    return tl.where(temperature == 1, largest, 0.0)


@triton.jit
def _largest(logits, banned, vocab, CHUNK: tl.constexpr):
    """With the first id that has it. NaN counts as infinity, since either fails the row."""
    best, best_ids = tl.full([CHUNK], -_INF, tl.float32), tl.zeros([CHUNK], tl.int32)
    for first in range(0, vocab, CHUNK):
        ids = first + tl.arange(0, CHUNK)
        x = _load(logits, banned, ids, vocab)
        x = tl.where(x < _INF, x, _INF)
        best, best_ids = tl.maximum(best, x), tl.where(x > best, ids, best_ids)
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, best_ids, vocab))


@triton.jit
def _log_sum(logits, banned, vocab, largest, temperature, floor, masses, CHUNK: tl.constexpr):
    """Over the scaled logits that reach `floor`. Each block's share of the sum goes to `masses`."""
    sums = tl.zeros([CHUNK // _BLOCK], tl.float32)
    for first in range(0, tl.cdiv(vocab, _BLOCK), CHUNK // _BLOCK):
        blocks = first + tl.arange(0, CHUNK // _BLOCK)
        x = _load(logits, banned, blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :], vocab)
        x = _scaled(x, largest, temperature)
        mass = tl.sum(tl.where(x >= floor, tl.exp(x - _top(largest, temperature)), 0.0), 1)
        sums += mass
        if masses is not None:
            tl.store(masses + blocks, mass, blocks * _BLOCK < vocab)
    return tl.log(tl.sum(sums))


@triton.jit
def _floor(logits, banned, vocab, largest, reals, top_k, CHUNK: tl.constexpr):
    """Top-k, then top-p of what is left, then min-p."""
    temperature, top_p, min_p = tl.load(reals), tl.load(reals + 1), tl.load(reals + 2)
    floor = tl.full([], -_INF, tl.float32)
    if top_k > 0:
        floor = _search(logits, banned, vocab, largest, temperature, top_k.to(tl.float32), True, CHUNK)
    if top_p < 1:
        left = tl.exp(_log_sum(logits, banned, vocab, largest, temperature, floor, None, CHUNK))
        target = tl.maximum(top_p * left, 1.0)  # the best token weighs 1
        floor = tl.maximum(floor, _search(logits, banned, vocab, largest, temperature, target, False, CHUNK))
    return tl.maximum(floor, _top(largest, temperature) + tl.log(min_p.to(tl.float64)).to(tl.float32))


@triton.jit
def _search(logits, banned, vocab, largest, temperature, target, COUNTS: tl.constexpr, CHUNK: tl.constexpr):
    """The highest floor that keeps the `target` number or mass of tokens. Each pass finds two of its bits."""
    rank, step = tl.full([], -(1 << 31), tl.int64), tl.full([], 1 << 30, tl.int64)
    for _ in range(16):
        low, middle, high = _float_of(rank + step), _float_of(rank + 2 * step), _float_of(rank + 3 * step)
        from_low = tl.zeros([CHUNK], tl.float32)
        from_middle, from_high = from_low, from_low
        for first in range(0, vocab, CHUNK):
            x = _scaled(_load(logits, banned, first + tl.arange(0, CHUNK), vocab), largest, temperature)
            weights = 1.0 if COUNTS else tl.exp(x - _top(largest, temperature))
            from_low += tl.where(x >= low, weights, 0.0)
            from_middle += tl.where(x >= middle, weights, 0.0)
            from_high += tl.where(x >= high, weights, 0.0)
        steps = tl.where(tl.sum(from_low) >= target, 1, 0)
        steps = tl.where(tl.sum(from_middle) >= target, 2, steps)
        rank += step * tl.where(tl.sum(from_high) >= target, 3, steps)
        step >>= 2
    floor = _float_of(rank)
    return tl.where(floor > -_INF, floor, -_INF)


@triton.jit
def _float_of(rank):
    """The float32 values in their order, with 0.0 at rank 0 and NaN beyond the infinities."""
    bits = rank.to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _draw_block(masses, count, state):
    best, best_blocks = tl.full([512], -_INF, tl.float32), tl.zeros([512], tl.int32)
    for first in range(0, count, 512):
        blocks = first + tl.arange(0, 512)
        scores = tl.log(tl.load(masses + blocks, blocks < count, 0.0)) + _noise(state, blocks + _BLOCK)
        best, best_blocks = tl.maximum(best, scores), tl.where(scores > best, blocks, best_blocks)
    return tl.min(tl.where(best == tl.max(best), best_blocks, count))


@triton.jit
def _noise(state, numbers):
    """As in gumbel.py."""
    bits = _mix(state ^ _mix(numbers.to(tl.uint64)))
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _mix(state):
    state += 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)
