"""`attach`: checks its arguments, and picks the integration for its target."""

import inspect
from typing import Any

from torch import nn
from transformers import Trainer

from infer_engines import checks
from infer_engines.backends.base import check_options
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.protocol import InferEngine, is_engine
from infer_engines.registry import features_in, find_backend, load_engine
from swiftlite.integrations.attachment import Attachment
from swiftlite.integrations.generate.attach import attach_model, attach_trainer
from swiftlite.integrations.trl.attach import attach_trl, detach_earlier
from swiftlite.integrations.trl.trainers import check_generates_in_process, is_grpo, seam_of


def attach(
    target: Any, engine: InferEngine | None = None, /, *, replay_routing: bool = False, **engine_options: Any
) -> Attachment:
    """From now on, a TRL trainer, a transformers `Trainer` or a model generates on an engine.

    With no engine it starts one on the target's model, with `engine_options` as `load_engine` takes them. It takes
    the place of an earlier `attach`. With `replay_routing`, GRPO trains an MoE on the experts that the engine chose.
    """
    if not isinstance(target, Trainer | nn.Module):
        raise checks.refusal("attach's target", "a TRL trainer, a transformers Trainer or a model", target)
    if "engine" in engine_options:
        raise InvalidRequestError("attach takes the engine by position: attach(target, engine)")
    if engine is not None and not is_engine(engine):
        raise checks.refusal("engine", "an InferEngine or None", engine)
    if engine is not None and engine_options:
        raise InvalidRequestError(
            f"attach takes an engine or options for a new one, not both: give {min(engine_options)}= to load_engine"
        )
    _check_names(engine_options)
    if checks.flag("replay_routing", replay_routing) and not is_grpo(target):
        raise UnsupportedError(
            f"replay_routing=True is for TRL's GRPOTrainer, not for {type(target).__name__}: in a loop of your own, "
            "use rollout.replay_routing"
        )
    if isinstance(target, nn.Module):
        return attach_model(target, engine, engine_options)
    detach_earlier(target)
    check_generates_in_process(target)
    if seam := seam_of(target):
        return attach_trl(target, seam, engine, engine_options, replay_routing=replay_routing)
    return attach_trainer(target, engine, engine_options)


def _check_names(engine_options: dict[str, Any]) -> None:
    """A trainer's engine starts only at its first rollout, which is late to hear of a misspelling."""
    backend = engine_options.get("backend", "native")
    features = features_in(engine_options)
    if (load := inspect.getfullargspec(find_backend(backend))).varkw is None:
        known = ["backend", *inspect.getfullargspec(load_engine).kwonlyargs, *load.kwonlyargs]
        check_options(backend, engine_options, known)
        check_options(backend, features, load.kwonlyargs)
