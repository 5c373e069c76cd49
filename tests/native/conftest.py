import pytest
import torch

from infer_engines import devices
from infer_engines.backends.native.cpu import recorder
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.startup import kernel_selection
from tests.support import graphs


@pytest.fixture(autouse=True)
def parallel_kernels(several_torch_threads):
    """The C kernels split their work among torch's threads."""


@pytest.fixture
def captured(monkeypatch, caplog):
    caplog.set_level("INFO", "swiftlite")
    return graphs.watch(monkeypatch)


@pytest.fixture
def start(load, captured):
    def start(model, **options):
        engine = load(model, **{"graphs": True} | options)
        captured.clear()  # of the self-test
        return engine

    return start


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    selection = kernel_selection.KernelSelection(Kernels(torch.float32).attend)
    monkeypatch.setattr(kernel_selection, "_triton_kernels", lambda *arguments: selection)
    monkeypatch.setattr(kernel_selection, "CudaRecorder", recorder.CpuRecorder)
