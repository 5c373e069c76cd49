"""The Triton kernels under Triton's interpreter, which runs their own source on a CPU. It has no bfloat16."""

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cuda.attention import attend
from infer_engines.backends.native.startup import kernel_selection
from tests.backends.triton_kernels.recording import record_launches
from tests.support import graphs, models, oracle
from tests.support.attention import WINDOWS, assert_attends
from tests.support.engines import request, rollout


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("sizes", "softcap", "has_sinks"),
    [
        ((6, 2, 64, 64), None, True),
        ((2, 2, 80, 80), 1.5, True),
        ((20, 1, 24, 8), None, False),
        ((2, 1, 256, 256), 50.0, False),
    ],
)
def test_attention(sizes, softcap, has_sinks, window, dtype):
    assert_attends(attend, LayerShape(*sizes, dtype, softcap, has_sinks), window)


def test_engine_runs_from_graphs_before_and_after_sleep(load, monkeypatch):
    """The CPU's recorder stands in for CUDA's."""
    record_launches(monkeypatch)
    captured = graphs.watch(monkeypatch)
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "CudaRecorder", CpuRecorder)
    monkeypatch.setattr(CpuRecorder, "largest_mixed_step", 64)
    windows = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    model = models.small("gemma2", attn_logit_softcapping=2.0, **windows)
    engine = load(model, kernels=True, graphs=True)
    captured.clear()
    for _ in range(2):
        oracle.assert_matches(model, engine.infer([request(40)], rollout(n=3, max_tokens=4)))
        engine.sleep()
        occupied = [torch.full((2**24,), torch.nan) for _ in range(4)]  # so that the cache comes back elsewhere
        engine.wake_up()
        del occupied
    assert [graph.replays for graph in captured] == [2, 6]  # the padded prefill, and the decode steps
