"""What runs in a replica's process. This file imports quickly, so that a slow node is not taken for a full cluster."""

from typing import Any

from infer_engines.executors import environment


class Actor:
    def ping(self) -> None:
        """Returns as soon as Ray has found it a place."""

    def begin(self, threads: int | None) -> set[str]:
        """Returns the physical devices that Ray has given it."""
        environment.prepare_replica()
        import torch

        from infer_engines.executors.worker import Worker

        if threads:
            torch.set_num_threads(threads)
        self._worker = Worker()
        return environment.assigned_devices()

    def run(self, *message: Any) -> Any:
        """Ray fetches a shared object only if it is an argument by itself, so a message is not one tuple."""
        return self._worker.run(*message)
