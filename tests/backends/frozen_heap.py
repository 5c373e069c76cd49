"""A pytest plugin that hides from the garbage collector what is alive as a test begins: mostly imported modules.

Engines ask for several collections at each start and close, and one over all that they import takes most of a second.
"""

import gc


def pytest_runtest_setup():
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python collect several times more as they end
