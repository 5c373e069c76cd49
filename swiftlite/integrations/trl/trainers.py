"""Which of TRL's trainers have a `vllm_generation`, and whether the installed release is as we expect."""

import importlib
import inspect
from dataclasses import dataclass
from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.patching import patches, warn_if_untested
from swiftlite.integrations.trl.generation import EngineGeneration

TESTED = "==1.20.*"
# By the class whose constructor makes it: the attribute that holds the step of the last sync.
_STEP_MARKERS = {
    **dict.fromkeys(("GRPOTrainer", "RLOOTrainer", "DistillationTrainer"), "_last_loaded_step"),
    **dict.fromkeys(("SDFTTrainer", "SDPOTrainer"), "_last_loaded_step"),
    **dict.fromkeys(("GOLDTrainer", "IWOPDTrainer"), "_last_vllm_sync_step"),
}


@dataclass(frozen=True)
class Seam:
    trainer_name: str
    step_marker: str


def check_generates_in_process(trainer: Any) -> None:
    """Refuses a trainer that would go on generating somewhere else."""
    name = type(trainer).__name__
    if any(base.__name__.startswith("Async") for base in _bases_from("trl", trainer)):
        raise UnsupportedError(f"{name} generates only through a vLLM server, so attach cannot serve it")
    if _bases_from("swift", trainer) and _bases_from("trl", trainer):
        raise UnsupportedError(f"ms-swift's {name} has its own rollouts: use `swift rlhf --rollout_backend native`")
    if getattr(trainer, "use_vllm", False):
        raise InvalidRequestError(
            f'this {name} has use_vllm=True, and so its own engine: leave that off, and give attach backend="vllm"'
        )
    if getattr(trainer, "rollout_func", None) is not None:
        raise InvalidRequestError(f"this {name} generates with its rollout_func: use either that or attach")


def seam_of(trainer: Any) -> Seam | None:
    """None for a trainer that generates only with `model.generate`."""
    owner = next((base for base in _bases_from("trl", trainer) if base.__name__ in _STEP_MARKERS), None)
    if owner is None:
        return None
    seam, version = Seam(owner.__name__, _STEP_MARKERS[owner.__name__]), patches.patch.installed_version("trl")
    if not _is_as_expected(owner, seam):
        raise UnsupportedError(
            f"the {seam.trainer_name} of TRL {version} has no vllm_generation that attach can serve: "
            f"install 'trl{TESTED}'"
        )
    warn_if_untested("trl", TESTED)
    return seam


def is_grpo(target: object) -> bool:
    return any(base.__name__ == "GRPOTrainer" for base in _bases_from("trl", target))


def _bases_from(package: str, trainer: Any) -> list[type]:
    """By name, since importing TRL's experimental trainers is slow and warns."""
    return [base for base in type(trainer).__mro__ if base.__module__.partition(".")[0] == package]


def _is_as_expected(owner: type, seam: Seam) -> bool:
    try:
        theirs = importlib.import_module("trl.generation.vllm_generation").VLLMGeneration
        assigned = inspect.unwrap(vars(owner)["__init__"]).__code__.co_names
    except (ImportError, AttributeError, KeyError):
        return False
    return (
        {"use_vllm", "vllm_generation", seam.step_marker} <= set(assigned)
        and [*inspect.signature(theirs.generate).parameters]
        == [*inspect.signature(EngineGeneration.generate).parameters]
        and "return_sampling_mask" in inspect.signature(theirs).parameters  # it came with the result's fifth item
    )
