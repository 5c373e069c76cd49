import contextlib
import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite("tests.support", "tests.cli.checks", "tests.backends.vllm.checks")

from infer_engines.patching import patches  # noqa: E402
from swiftlite import load_engine  # noqa: E402
from tests.support import models  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# It would also draw the constants of whichever modules are loaded, so its examples would depend on the tests before.
providers._get_local_constants = providers.Constants

# A shell starts background jobs deaf to Ctrl-C, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--target", default="tests.conformance.targets", help="the module of the conformance TARGETS")


def pytest_runtest_setup():
    """Hides from the garbage collector what is alive as a test begins: mostly imported modules.

    Engines ask for several collections at each start and close, and one over all that they import takes half a second.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python collect several times more as they end


@pytest.fixture(autouse=True)
def unpatched_trl():
    """`trl_rollout(engine)` applies a patch, which would stay on for later tests and their processes."""
    yield
    if "trl" in os.environ.get("SWIFTLITE_PATCHES", ""):
        patches.revert("trl")


@pytest.fixture(scope="session")
def reference():
    """The model behind `checkpoint`. No test may change it."""
    return models.tiny()


@pytest.fixture(scope="session")
def checkpoint(reference, tmp_path_factory):
    return models.save(reference, tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def load():
    """`load_engine` on the CPU, with SmolLM2's tokenizer for live modules, closed after the test."""
    with contextlib.ExitStack() as engines:

        def load(model, backend="native", **options):
            is_path = isinstance(model, str)
            defaults = {"dtype": "float32"} if is_path else {"tokenizer": models.smol_tokenizer()}
            return engines.enter_context(load_engine(model, backend, **{"device": "cpu"} | defaults | options))

        yield load


@pytest.fixture
def several_torch_threads():
    """`make test` gives torch one thread, under which a kernel cannot race and no engine can lower the count."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)
