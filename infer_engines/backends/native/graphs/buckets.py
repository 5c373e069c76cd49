"""The sizes that have graphs, and the one to which a step is padded."""

from collections.abc import Iterator, Sequence

from infer_engines.backends.native.attention.metadata import Bucket
from infer_engines.backends.native.scheduler import Span, bucket_of


class Buckets:
    """Some are for steps in which every sequence decodes, and the others for steps with prefill."""

    def __init__(self, sequences: int, tokens: int, tile_tokens: int, unpadded: int = 0) -> None:
        """For steps of up to that many sequences and, if they have prefill, tokens."""
        sizes = sorted({count if count <= unpadded else bucket_of(count) for count in range(1, sequences + 1)})
        self._decoding = [Bucket(size, size, 1) for size in sizes]
        self._mixed = [Bucket(size, min(size, sizes[-1]), tile_tokens) for size in _token_counts(tokens)]
        # The largest first, so that the others fit in the memory that its capture leaves in their pool.
        self.all = sorted({*self._decoding, *self._mixed}, reverse=True)

    def for_step(self, spans: Sequence[Span]) -> Bucket | None:
        tokens = sum([span.end - span.start for span in spans])
        if tokens == len(spans):
            buckets, rows = self._decoding, tokens
        else:
            buckets, rows = self._mixed, max(len(spans), sum([span.end - span.logits_from for span in spans]))
        return next((bucket for bucket in buckets if tokens <= bucket.tokens and rows <= bucket.spans), None)


def _token_counts(most: int) -> Iterator[int]:
    """32, 64, 128, 192, 256, and then four to a doubling: from there on a GPU is slowed by each token of padding."""
    size = 32
    while size < most:
        yield size
        size += min(size, max(64, 1 << size.bit_length() - 3))
    if most > 1:
        yield most
