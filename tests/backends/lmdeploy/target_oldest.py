"""The same target on the oldest release whose PyTorch engine we run."""

import atexit
import contextlib
import importlib

from tests.backends.lmdeploy import releases

_for_the_whole_run = contextlib.ExitStack()
atexit.register(_for_the_whole_run.close)
_for_the_whole_run.enter_context(releases.installed(releases.WITH_PYTORCH_ENGINE[0]))

TARGETS = importlib.import_module("tests.backends.lmdeploy.target").TARGETS
