"""How buckets of weights reach vLLM's workers."""

from infer_engines.backends.external.outgoing import Tensors
from infer_engines.backends.vllm import worker
from infer_engines.backends.vllm.driver import Driver


class Transfer:
    """As arguments of a call: the tensors themselves in this process, and copies through host memory to another."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def start(self) -> None:
        self._driver.on_workers(worker.start_reload)

    def send(self, bucket: Tensors) -> None:
        if not self._driver.is_in_process:
            bucket = {name: tensor.cpu() for name, tensor in bucket.items()}
        self._driver.on_workers(worker.load_bucket, bucket)

    def finish(self) -> None:
        """Also called after a failure, so that the model gets its tensors back."""
        self._driver.on_workers(worker.finish_reload)


def transfer_for(driver: Driver) -> Transfer:
    return Transfer(driver)
