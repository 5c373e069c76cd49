"""The patch, on SGLang's real `WeightUpdater` with no scheduler. Faked: the model, and a group of one rank."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.sglang.loading import RELEASES
from infer_engines.patching import patches

[PATCH] = patches.sglang.PATCHES


@pytest.fixture(scope="module")
def in_child():
    """Another test checks that this process has not imported SGLang."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


class Model(torch.nn.Linear):
    def load_weights(self, weights):
        for name, tensor in weights:
            if name == "bias":
                self.bias.data.copy_(tensor)


def update(is_patched, name, size):
    from sglang.srt.distributed import communication_op
    from sglang.srt.model_executor.model_runner_components import weight_updater

    model = Model(2, 2)
    unused = ("tp_rank", "gpu_id", "model_config", "update_model_fields", "recapture_cuda_graph", "get_model_runner")
    updater = weight_updater.WeightUpdater(
        device="cpu", get_model=lambda: model, custom_weight_loaders={}, **dict.fromkeys(unused)
    )
    with pytest.MonkeyPatch.context() as fake, patches.applied(*[PATCH.name] * is_patched):
        fake.setattr(communication_op, "_control_request_groups", list)
        fake.setattr(weight_updater, "get_parallel", lambda: SimpleNamespace(tp_size=1, pp_size=1))
        fake.setattr(weight_updater, "_engine_rank", lambda: 0)
        fake.setattr(weight_updater, "assert_weight_cache_inactive", lambda _: None)
        return updater.update_weights_from_tensor([(name, torch.ones(size))])


def parameters_of(symbol):
    return list(inspect.signature(getattr(*patches.patch.locate(symbol))).parameters)


def test_patch_covers_the_backends_releases_and_restates_the_right_signatures(in_child):
    assert RELEASES.ranges == (PATCH.versions,)
    signatures = [in_child(parameters_of, symbol) for symbol in PATCH.symbols]
    assert signatures == [["obj"], ["self", "named_tensors", "load_format"]]


def test_skipped_tensor_fails_the_update_only_with_the_patch(in_child):
    assert in_child(update, False, "nowhere", 2) == (True, "Success")
    assert in_child(update, True, "nowhere", 2) == (False, "its model has no place for nowhere")
    assert in_child(update, True, "bias", 2) == (True, "Success")


def test_loaders_error_is_returned_only_with_the_patch(in_child):
    with pytest.raises(RuntimeError, match="must match"):
        in_child(update, False, "bias", 3)
    succeeded, message = in_child(update, True, "bias", 3)
    assert (succeeded, message.startswith("its loader raised RuntimeError")) == (False, True)
