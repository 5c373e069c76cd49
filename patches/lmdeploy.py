"""Patches to LMDeploy's PyTorch engine, and the list of all that are to LMDeploy."""

from typing import Any

from . import turbomind_devices, turbomind_rebuilds, turbomind_reloads
from .patch import Function, Patch, around

_ENGINE = "lmdeploy.pytorch.engine"
_AGENT = f"{_ENGINE}.model_agent.agent:BaseModelAgent"
_LOADER = "lmdeploy.pytorch.weight_loader.model_weight_loader"
_VERSIONS = ">=0.14"  # with no upper bound, since without them a newer release could be silently wrong


def _update_params(executor: Any, request: Any) -> None:
    """As on the Ray executor. It also takes a dict of tensors, since a process cannot open its own IPC handles."""
    from lmdeploy.pytorch.weight_loader.model_weight_loader import ModelWeightLoader
    from lmdeploy.utils import serialize_state_dict

    agent, tensors = executor.model_agent, request.serialized_named_tensors
    if isinstance(tensors, dict):
        with agent.all_context():
            model = agent.patched_model.get_model()
            model.load_weights(ModelWeightLoader._rename_weights_iterator(tensors.items(), model))
        if not request.finished:
            return
        request = type(request)(serialized_named_tensors=serialize_state_dict({}), finished=True)
    agent.update_params(request)
    if request.finished:
        agent.reset_graph_runner()  # finishing may move a tensor that a captured graph points at


class _OwnGenerator:
    """NumPy as one module sees it."""

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy
        self.random = numpy.random.RandomState()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numpy, name)


class _OwnTorchGenerator:
    """torch as one module sees it, which makes up ids to warm up with."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._generator = torch.Generator()

    def randint(self, *arguments: Any, device: Any = None, **options: Any) -> Any:
        return self._torch.randint(*arguments, **options, generator=self._generator, device="cpu").to(device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._torch, name)


def _with_configured_activation(kind: Any) -> Any:
    def __init__(mlp: Any, config: Any, *arguments: Any, **options: Any) -> None:
        from transformers.activations import ACT2FN

        kind.__init__(mlp, config, *arguments, **options)
        mlp.act = ACT2FN[config.hidden_act]

    return type(kind.__name__, (kind,), {"__init__": __init__})


@around
def _unless_scored(match: Function, trie: Any, sequence: Any) -> None:
    if not sequence.return_logits:  # a prefix from the cache is not computed, and so would have no logits
        match(trie, sequence)


@around
def _generating_a_token(add_message: Function, engine: Any, requests: list[Any]) -> None:
    """Logits must be asked for with max_new_tokens=0.

    Such a sequence stays in the model's batch but not in the scheduler's, and the requests after it would each be
    continued from another's state.
    """
    for settings in (request.data["sampling_param"] for request in requests):
        settings.max_new_tokens = max(settings.max_new_tokens, 1)
    add_message(engine, requests)


PATCHES = (
    turbomind_devices.PATCH,
    turbomind_reloads.PATCH,
    Patch(
        name="lmdeploy-single-device-reload",
        package="lmdeploy",
        versions=_VERSIONS,
        reason="update_params raises NotImplementedError on the PyTorch engine's single-device executor",
        adds={f"{_ENGINE}.executor.uni_executor:UniExecutor.update_params": _update_params},
        needs=(
            f"{_AGENT}.all_context",
            f"{_AGENT}.reset_graph_runner",
            f"{_AGENT}.update_params",
            f"{_LOADER}:ModelWeightLoader._rename_weights_iterator",
            "lmdeploy.utils:serialize_state_dict",
        ),
    ),
    Patch(
        name="lmdeploy-own-generator",
        package="lmdeploy",
        versions=_VERSIONS,
        reason="the PyTorch engine draws from NumPy's global generator at every step, and from torch's as it warms up",
        wraps={
            "lmdeploy.pytorch.strategies.ar.sampling:np": _OwnGenerator,
            f"{_LOADER}:np": _OwnGenerator,
            "lmdeploy.pytorch.strategies.base.model_inputs:torch": _OwnTorchGenerator,
            "lmdeploy.pytorch.models.utils.cudagraph:torch": _OwnTorchGenerator,
        },
    ),
    Patch(
        name="lmdeploy-vision-activation",
        package="lmdeploy",
        versions=_VERSIONS,
        reason="the PyTorch engine runs Qwen2-VL's vision encoder with GELU, and not with its sigmoid approximation",
        wraps={"lmdeploy.pytorch.models.qwen2_vl:VisionMlp": _with_configured_activation},
    ),
    Patch(
        name="lmdeploy-scoring",
        package="lmdeploy",
        versions=_VERSIONS,
        reason="a request for a prompt's logits gets none for a cached prefix, and corrupts those batched with it",
        wraps={
            "lmdeploy.pytorch.paging.block_trie:BlockTrie.match": _unless_scored,
            f"{_ENGINE}:Engine._add_message": _generating_a_token,
        },
    ),
    turbomind_rebuilds.PATCH,  # last, so that LMDeploy has been imported when it looks for TurboMind
)
