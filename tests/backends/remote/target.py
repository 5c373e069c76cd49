"""The remote backend, over real servers on the native one. One other process runs them all, as a start is slow."""

import contextlib
import multiprocessing
from functools import cache
from multiprocessing.managers import BaseManager
from pathlib import Path

from swiftlite import Capability, load_engine
from swiftlite.server.models import Model
from tests.conformance.targets import CONSTRAINTS, CORE, TRAINER_OPTIONS, Target
from tests.support.servers import served

ADMIN_KEY = "for-admins"


class Server:
    def __init__(self, model, options):
        self._exits = contextlib.ExitStack()
        engine = self._exits.enter_context(load_engine(model, dtype="float32", device="cpu", **options))
        self._url = self._exits.enter_context(served(engine, base=Model(model), admin_key=ADMIN_KEY)).url

    def url(self):
        return self._url

    def stop(self):
        self._exits.close()


class Elsewhere(BaseManager):
    pass


Elsewhere.register("Server", Server)


@cache
def elsewhere():
    manager = Elsewhere(ctx=multiprocessing.get_context("spawn"))
    manager.start()
    return manager


class Remote(Target):
    def open(self, model, **options):
        if not (model and Path(model).is_dir()):
            return super().open(model, **options)
        server = elsewhere().Server(model, {name: options.pop(name) for name in {"max_num_seqs"} & options.keys()})
        try:
            engine = super().open(server.url(), **options)
        except BaseException:
            server.stop()
            raise
        close = engine.close
        engine.close = lambda: (close(), server.stop())
        return engine


TARGETS = [
    Remote(
        "remote",
        CORE
        | TRAINER_OPTIONS
        | CONSTRAINTS
        | {Capability.REASONING_BUDGET}
        | {Capability.BEAM_SEARCH, Capability.ADAPTERS, Capability.WEIGHT_READ_BACK, Capability.SLEEP},
        # Small buckets, so that the server has begun to write by the time that a source fails.
        options={"admin_key": ADMIN_KEY, "bucket_bytes": 1 << 16},
        vision_kinds=("qwen2_vl", "smolvlm"),
    )
]
