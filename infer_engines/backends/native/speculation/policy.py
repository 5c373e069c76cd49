"""Chooses how many tokens to draft, from measured times and acceptance. It may choose none.

A size that has not been timed lately is taken to be as fast as the other sizes allow, and acceptance that has not been
seen lately to be high. So whatever might pay is tried now and then, and nothing else is.
"""

from collections import deque

_MARGIN = 1.05  # by which drafting must promise to be faster
_LIFETIME = 512  # steps, of a timing. Contexts grow and other programs come and go
_KEPT_PER_DRAFT = 0.97  # of what is known of acceptance, after each draft that was checked
_KEPT_PER_STEP = 0.995  # and after each step without drafts
_FEW = 8  # sequences. With more, a try costs so much that it needs a sign that the step is bound by memory


class Timings:
    """The seconds that a pass takes, by its number of rows."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[float]] = {}
        self._known: dict[int, float] = {}
        self._timed_at: dict[int, int] = {}  # the oldest first

    def add(self, rows: int, seconds: float, step: int) -> None:
        recent = self._recent.setdefault(size := _rounded(rows), deque(maxlen=3))
        recent.append(seconds)
        if len(recent) > 1:  # the first may have compiled a kernel or captured a graph
            self._known[size] = min(recent)
        self._timed_at.pop(size, None)
        self._timed_at[size] = step

    def forget_before(self, step: int) -> None:
        while self._timed_at and self._timed_at[size := next(iter(self._timed_at))] < step:
            del self._timed_at[size], self._recent[size]
            self._known.pop(size, None)

    def knows(self, rows: int) -> bool:
        return _rounded(rows) in self._known

    def estimate(self, rows: int) -> float:
        """More rows take no less time, and no more for each."""
        if (size := _rounded(rows)) in self._known:
            return self._known[size]
        return max((seconds * min(size / other, 1) for other, seconds in self._known.items()), default=0)


class DraftPolicy:
    def __init__(self, most_drafts: int, most_rows: int) -> None:
        self.most_drafts, self.most_rows = most_drafts, most_rows
        self._model, self._draft = Timings(), Timings()
        self._per_token: dict[int, float] = {}  # the least seconds so far, by the bit length of a step's tokens
        self._steps = 0
        self.forget_acceptance()

    @property
    def acceptance(self) -> float:
        """The chance that a draft is right if those before it were."""
        return (self._right + 1) / (self._checked + 1)

    def forget_acceptance(self) -> None:
        self._right = self._checked = 0.0

    def depth(self, sequences: int) -> int:
        """The number of tokens to draft for each."""
        plain = self._model.estimate(sequences)
        if not sequences or (sequences > _FEW and not self._is_memory_bound(sequences, plain)):
            return 0
        draft, acceptance = self._draft.estimate(sequences), self.acceptance
        most = min(self.most_drafts, self.most_rows // sequences - 1)
        if sequences > 1 and not self._draft.knows(sequences):  # the cheapest way to time it
            most = min(most, 1)
        best, least, tokens = 0, plain / _MARGIN, 1.0
        for depth in range(1, most + 1):
            tokens += acceptance**depth
            if (each := (depth * draft + self._model.estimate(sequences * (depth + 1))) / tokens) < least:
                best, least = depth, each
        return best

    def note_step(self, tokens: int, seconds: float, *, is_decoding: bool) -> None:
        """One without drafts."""
        self._right *= _KEPT_PER_STEP
        self._checked *= _KEPT_PER_STEP
        size, each = tokens.bit_length(), seconds / tokens
        self._per_token[size] = min(self._per_token.get(size, each), each)
        if is_decoding:
            self._note_pass(tokens, seconds)

    def note_round(self, sequences: int, draft_seconds: float, rows: int, seconds: float) -> None:
        """`draft_seconds` are those of one pass of the draft, and `seconds` those of verifying the `rows`."""
        self._draft.add(sequences, draft_seconds, self._steps)
        self._note_pass(rows, seconds)

    def note_drafts(self, checked: int, right: int) -> None:
        kept = _KEPT_PER_DRAFT**checked
        self._right, self._checked = self._right * kept + right, self._checked * kept + checked

    def _note_pass(self, rows: int, seconds: float) -> None:
        self._model.add(rows, seconds, self._steps)
        self._steps += 1
        self._model.forget_before(self._steps - _LIFETIME)
        self._draft.forget_before(self._steps - _LIFETIME)

    def _is_memory_bound(self, sequences: int, seconds: float) -> bool:
        """Whether a larger step, such as a prefill, has had its tokens for half the price."""
        larger = [each for size, each in self._per_token.items() if size > sequences.bit_length()]
        return seconds / sequences > 2 * min(larger, default=0)


def _rounded(rows: int) -> int:
    """Up, to one of eight sizes in each doubling."""
    return rows + -rows % (1 << max(rows.bit_length() - 4, 0))
