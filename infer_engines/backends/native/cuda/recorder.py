"""A step recorded as a CUDA graph."""

from collections.abc import Callable

import torch


class CudaRecorder:
    """Its graphs have one pool of memory, which they can share since they never run at once."""

    largest_batch = 512  # past it, a step keeps a GPU busy for longer than its launches take

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, step: Callable[[], None]) -> Callable[[], object]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # around the capture too, which keeps its stream if it fails
            step()  # cuBLAS sets a stream up at its first use
            graph = torch.cuda.CUDAGraph()
            # By default a capture forbids some CUDA calls to every thread, the trainer's included.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        return graph.replay
