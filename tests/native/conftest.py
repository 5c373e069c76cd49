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
    """The C attention and the CPU's recorder stand in for Triton's and for CUDA graphs. Nothing is fused."""
    attend = Kernels(torch.float32).attend

    def kernels(model, shapes):
        kernel_selection._compare_attention(attend, shapes, model.device)
        return kernel_selection.KernelSelection(attend)

    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "_triton_kernels", kernels)
    monkeypatch.setattr(kernel_selection, "_with_triton_fusions", lambda selection, *_: selection)
    monkeypatch.setattr(kernel_selection, "CudaRecorder", recorder.CpuRecorder)
