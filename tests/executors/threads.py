"""Fakes the processes: each real worker, with a real native backend, runs on a thread, and messages are pickled."""

import contextlib
import pickle
import queue
import threading

from infer_engines.backends.native.loading import load as load_native
from infer_engines.engine.futures import SafeFuture
from infer_engines.executors.backend import ExecutorBackend
from infer_engines.executors.backend_spec import spec_for
from infer_engines.executors.executor import Executor
from infer_engines.executors.worker import Worker
from tests.support.engines import wait_until

EAGER = {"kernels": False, "graphs": False, "pack_weights": False}  # so that a worker starts quickly


class WorkerThread:
    def __init__(self, executor):
        self.executor, self.worker, self.received, self.is_dead = executor, Worker(), [], False
        self._inbox, self._pending, self._lock = queue.SimpleQueue(), set(), threading.RLock()
        self.thread = threading.Thread(target=self._serve, daemon=False)  # Python must not exit while it is in torch
        self.thread.start()

    @property
    def prompts(self):
        return [job.token_ids for _, jobs, *_ in self.steps for job, _ in jobs]

    @property
    def steps(self):
        return [message for message in self.received if message[0] is Worker.step]

    def send(self, *message):
        with self._lock:
            self._pending.add(reply := SafeFuture())
            # Together, as in the real handles, so that Ctrl-C cannot put the replies out of step.
            self.close() if self.is_dead else self._inbox.put((pickle.dumps(message), reply))
        return reply

    def close(self):
        with self._lock:
            self.is_dead = True
            self._inbox.put(None)
            while self._pending:
                self._pending.pop().set_exception(ConnectionError("it was killed"))

    def _serve(self):
        with contextlib.closing(self.worker):
            for pickled, reply in iter(self._inbox.get, None):
                self.received.append(message := pickle.loads(pickled))
                if self.executor.dies_on(self, message):
                    self.close()
                if self.is_dead:
                    return
                result = pickle.loads(pickle.dumps(self.worker.run(*message)))
                with self._lock:
                    if not self.is_dead:
                        self._pending.remove(reply)
                        reply.set_result(result)


class ThreadExecutor(Executor):
    restarts = True

    def __init__(self):
        self.started, self.shared, self.may_start = [], 0, threading.Event()
        self.dies_on = lambda thread, message: False
        self.may_start.set()

    def start(self, given_up):
        wait_until(lambda: self.may_start.is_set() or given_up.is_set())
        self.started.append(thread := WorkerThread(self))
        return thread

    def share(self, data):
        self.shared += len(data)
        return data

    def close(self):
        assert all(thread.is_dead for thread in self.started)


def load_one_at_a_time(request, _lock=threading.Lock(), **options):  # noqa: B008
    with _lock:  # as it loads, transformers changes torch's defaults and turns off tying, for the whole process
        return load_native(request, **EAGER | options)


def load_in_a_child(request, **options):
    (executor := ThreadExecutor()).restarts = False
    return ExecutorBackend(
        executor, spec_for(load_one_at_a_time, request, options, needs_tensors=True), request, ["a child"]
    )


def live(engine):
    return engine.core.backend._group.live
