"""Where the CUDA kernel splits the keys of a token that decodes, and how much room the partial results get."""

from infer_engines.backends.native.attention.kv_cache import LayerShape

SPLIT = 512  # keys
PARTS_EACH = 128  # the most partial results of one token
PARTS_IN_ALL = 4096  # and of one step


def workspace_bytes(shape: LayerShape, tiles: int) -> int:
    """A partial result has an output, its largest score and its softmax's denominator for each head, in float32."""
    return most_parts(tiles) * shape.heads * (shape.value_dim + 2) * 4


def most_parts(tiles: int) -> int:
    return min(tiles * PARTS_EACH, PARTS_IN_ALL)
