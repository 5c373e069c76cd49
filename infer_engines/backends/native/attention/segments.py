"""Cuts a step's attention into segments, each a set of queries and one run of keys that they all read.

A prefix that many decoding sequences share becomes a single segment, so it is read once. Segments of about the same
shape are then bucketed, so that a layer needs a few padded calls rather than one for each sequence.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from infer_engines.backends.native.scheduler import Span

# Bounds on one segment and one bucket, and so on the size of masks and scores.
_MAX_ROWS = 256
_MAX_KEYS = 2048
_MAX_BUCKET_COST = 1 << 19
# Costs are in query-key pairs: fetching a key is worth a few, and one more call is worth a few thousand.
_FETCH_COST = 4
_CALL_COST = 4000


@dataclass(slots=True)
class Segment:
    rows: Sequence[int]  # of the step's packed tokens
    blocks: list[int]  # the whole block table of any sequence among them
    start: int  # key positions
    end: int

    @property
    def keys(self) -> int:
        return self.end - self.start


def find_segments(
    spans: Sequence[Span], positions: Sequence[int], block_size: int, window: int | None
) -> list[Segment]:
    """Every key that a query may see is in exactly one of its segments."""
    segments = []
    decoding = []
    row = 0
    for span in spans:
        length = span.end - span.start
        if length == 1:
            decoding.append((row, span))
        else:
            for first in range(0, length, _MAX_ROWS):
                last = min(first + _MAX_ROWS, length)
                segments.append(Segment(range(row + first, row + last), span.sequence.blocks, 0, span.start + last))
        row += length
    segments += _prefix_tree(decoding, block_size)

    pieces = []
    for segment in segments:
        earliest = min(positions[row] for row in segment.rows) - window + 1 if window else 0
        for start in range(max(segment.start, earliest), segment.end, _MAX_KEYS):
            pieces.append(Segment(segment.rows, segment.blocks, start, min(start + _MAX_KEYS, segment.end)))
    return pieces


def _prefix_tree(decoding: list[tuple[int, Span]], block_size: int) -> Iterator[Segment]:
    """One segment for each run of blocks that the same sequences share."""
    pending = [(0, decoding)]
    while pending:
        depth, members = pending.pop()
        branches = defaultdict(list)
        for row, span in members:
            if depth * block_size < span.end:
                branches[span.sequence.blocks[depth]].append((row, span))
        for branch in branches.values():
            tables = [span.sequence.blocks for _, span in branch]
            # What the least and the greatest table have in common, all have.
            least, greatest = min(tables), max(tables)
            shared = depth + 1 if len(branch) > 1 else len(least)
            while shared < min(len(least), len(greatest)) and least[shared] == greatest[shared]:
                shared += 1
            end = min(shared * block_size, max(span.end for _, span in branch))
            yield Segment([row for row, _ in branch], least, depth * block_size, end)
            if len(branch) > 1:
                pending.append((shared, branch))


def bucketed(segments: list[Segment]) -> list[list[Segment]]:
    """Largest first, a bucket grows until its padding would cost more than another call."""
    buckets: list[list[Segment]] = []
    rows = keys = useful = 0
    for segment in sorted(segments, key=lambda segment: (len(segment.rows).bit_length(), segment.keys), reverse=True):
        own = _cost(len(segment.rows), segment.keys)
        rows, keys, useful = max(rows, len(segment.rows)), max(keys, segment.keys), useful + own
        if buckets and (len(buckets[-1]) + 1) * _cost(rows, keys) <= min(useful + _CALL_COST, _MAX_BUCKET_COST):
            buckets[-1].append(segment)
        else:
            buckets.append([segment])
            rows, keys, useful = len(segment.rows), segment.keys, own
    return buckets


def _cost(rows: int, keys: int) -> int:
    return (rows + _FETCH_COST) * keys
