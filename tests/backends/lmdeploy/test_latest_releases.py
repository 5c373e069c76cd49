"""LMDeploy 0.14 to 0.18 as they come: on a machine with no GPU, and with a TurboMind that cannot reload.

The tests of TurboMind fake the GPUs (no_gpu.py), the native module and the native converter (fake_turbomind.py).
"""

import subprocess
import sys
import types

import pytest

from infer_engines.backends.lmdeploy import loading
from swiftlite import BackendUnavailableError, Capability, UnsupportedError, load_engine
from tests.backends.lmdeploy import fake_turbomind, no_gpu, releases
from tests.backends.lmdeploy.on_turbomind import policy, turbomind
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, probe, request

WHAT_WORKS = r'lmdeploy.*engine="pytorch".*lmdeploy<0\.14'


@pytest.fixture(params=releases.WITH_PYTORCH_ENGINE)
def built(request, monkeypatch):
    """The paths from which a native model was built."""
    paths = []

    def from_hf(self, model_path, engine_config, trust_remote_code):
        paths.append(model_path)
        self.engine_config = engine_config
        return fake_turbomind.Prebuilt(request.param, policy(0)), types.SimpleNamespace(model=None, export=lambda: None)

    with turbomind(request.param):
        monkeypatch.setattr(sys.modules["lmdeploy.turbomind"].TurboMind, "_from_hf", from_hf)
        yield paths


def test_turbomind_generates_and_refuses_an_update_before_reading_it(built, load, saved):
    engine = load(saved, "lmdeploy", engine="turbomind", device="cuda", dtype="float16")
    oracle.assert_matches(policy(0), probe(engine))
    ids = models.random_ids(20)
    expected = oracle.logprobs(policy(0), ids[:1], ids[1:]).tolist()
    assert engine.score([ids])[0] == pytest.approx(expected, abs=oracle.TOLERANCE)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    stream.close()
    assert_idle(engine)

    assert not engine.capabilities & {Capability.WEIGHT_UPDATE, Capability.SLEEP}
    weights = iter(policy(1).state_dict().items())
    with pytest.raises(UnsupportedError, match=WHAT_WORKS):
        engine.update_weights(weights)
    assert len(list(weights)) == len(policy(1).state_dict())
    with pytest.raises(UnsupportedError, match=WHAT_WORKS):
        engine.sleep()
    assert loading.probe().endswith("weight updates, sleep; turbomind on cuda: streaming, abort, seeds, score")


def test_turbomind_refuses_a_live_module_before_it_starts(built, load):
    with pytest.raises(UnsupportedError, match=WHAT_WORKS):
        load(policy(0), "lmdeploy", engine="turbomind", device="cuda", dtype="float16")
    assert not built


def test_turbomind_that_cannot_be_imported_is_not_replaced_by_the_other_engine(saved, monkeypatch):
    """The real wheel's native module needs CUDA's libraries."""
    no_gpu.show_devices(1, monkeypatch.setattr)
    with pytest.raises(BackendUnavailableError, match=r"importing lmdeploy failed.*pip install 'lmdeploy"):
        load_engine(saved, "lmdeploy", engine="turbomind", dtype="float16")
    assert loading.probe() == "pytorch on cuda: streaming, abort, seeds, score, weight updates, sleep"


def test_without_an_accelerator(saved):
    with pytest.raises(UnsupportedError, match=r"lmdeploy.*accelerator.*device=cpu"):
        load_engine(saved, "lmdeploy", device="cpu")
    with pytest.raises(BackendUnavailableError, match="accelerator"):
        loading.probe()


def test_float32_is_refused_and_not_rounded(saved, monkeypatch):
    no_gpu.show_devices(1, monkeypatch.setattr)
    with pytest.raises(UnsupportedError, match=r"lmdeploy.*dtype=float32"):
        load_engine(saved, "lmdeploy")


def test_lmdeploy_is_imported_late_and_leaves_logging_alone():
    script = """
import logging, sys
logging.basicConfig(level=logging.INFO)
from infer_engines.backends.lmdeploy import loading
assert "lmdeploy" not in sys.modules
loading._import("pytorch")
assert [handler.level for handler in logging.root.handlers] == [logging.NOTSET]
assert not logging.getLogger("lmdeploy").isEnabledFor(logging.INFO)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
