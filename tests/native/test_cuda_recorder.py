"""Who gets which stream, and whose waits are refused. Faked: torch.cuda, and the driver's streams."""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.native.cuda import recorder
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.graphs.host_reads import HostReadError


class Stream:
    workspace = None

    def wait_stream(self, other):
        pass


@pytest.fixture
def gpu(monkeypatch):
    """As in torch, a stream's first matmul makes its workspace, and destroying one of its graphs frees that."""
    gpu = SimpleNamespace(current=Stream(), mode=0, passes=0, graphs=weakref.WeakSet())

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.stream, self.workspace = gpu.current, gpu.current.workspace
            gpu.graphs.add(self)

        def capture_end(self):
            pass

        def replay(self):
            assert self.stream.workspace is self.workspace is not None

        def __del__(self):
            self.stream.workspace = None

    @contextlib.contextmanager
    def on_stream(stream):
        before, gpu.current = gpu.current, stream
        try:
            yield
        finally:
            gpu.current = before

    def matmul():
        gpu.passes, gpu.current.workspace = gpu.passes + 1, gpu.current.workspace or object()

    def wait():
        if gpu.mode:
            warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)

    gpu.matmul, gpu.wait = matmul, wait
    fakes = {"CUDAGraph": Graph, "stream": on_stream, "current_stream": lambda: gpu.current, "current_device": int}
    fakes |= {"graph_pool_handle": object, "get_sync_debug_mode": lambda: gpu.mode}
    for name, fake in (fakes | {"set_sync_debug_mode": lambda mode: setattr(gpu, "mode", mode)}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(recorder, "_new_stream", Stream)
    monkeypatch.setattr(recorder, "_idle_streams", defaultdict(list))
    return gpu


def test_graph_outlives_those_of_other_recorders(gpu):
    held = CudaRecorder().capture(gpu.matmul)
    for _ in range(40):
        CudaRecorder().capture(gpu.matmul)()
        held()
    assert (len(gpu.graphs), len(recorder._idle_streams[0])) == (1, 1)


def test_graph_outlives_a_failed_capture_on_its_stream(gpu):
    held = (own := CudaRecorder()).capture(gpu.matmul)
    with contextlib.suppress(ZeroDivisionError):
        own.capture(lambda: 1 / 0)
    del own
    held()
    assert len(gpu.graphs) == 2


@pytest.mark.parametrize("was_enabled", [True, False])
def test_no_garbage_is_collected_inside_a_capture(gpu, request, was_enabled):
    """It may hold anybody's graph, and CUDA ends a capture in which a graph is destroyed."""
    request.addfinalizer(gc.enable)
    (own := CudaRecorder()).capture(gpu.matmul)
    (gc.enable if was_enabled else gc.disable)()
    collects = []
    own.capture(lambda: collects.append(gc.isenabled()))
    with pytest.raises(ZeroDivisionError):
        own.capture(lambda: 1 / 0)
    assert (collects, gc.isenabled()) == ([False], was_enabled)


def test_each_thread_warms_up_once(gpu, threads):
    own = CudaRecorder()
    for _ in range(3):
        own.capture(gpu.matmul)
    assert gpu.passes == 3 + 1
    threads.submit(own.capture, gpu.matmul).result()
    assert gpu.passes == 4 + 2


@pytest.mark.parametrize("mode", [0, 1], ids=["off", "turned on by the user"])
def test_dry_pass_refuses_its_own_waits_and_not_the_trainers(gpu, threads, mode):
    gpu.mode = mode
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        before = [*warnings.filters]
        with CudaRecorder.waits_refused():
            threads.submit(gpu.wait).result()
        with pytest.raises(HostReadError, match="waits for the GPU"), CudaRecorder.waits_refused():
            gpu.wait()
        assert (gpu.mode, warnings.filters, len(shown)) == (mode, before, mode)


def test_graphs_are_captured_at_the_priority_of_the_engines_stream(monkeypatch):
    """torch has a replayed kernel keep the priority of the stream that captured it."""
    asked = []
    driver = SimpleNamespace(cuStreamCreateWithPriority=lambda handle, flags, priority: asked.append(priority))
    monkeypatch.setattr(recorder.ctypes, "CDLL", lambda name: driver)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle: None)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: asked.append(priority))
    recorder._new_stream()
    devices.new_stream(torch.device("cuda", 0))
    assert asked == [-1, -1]
