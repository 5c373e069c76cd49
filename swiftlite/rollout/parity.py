"""Proof that an engine has a trainer's weights."""

from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor, nn

from infer_engines import checks
from infer_engines.errors import EngineError
from infer_engines.logs import logger
from infer_engines.protocol import Capability, InferEngine, is_engine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig
from infer_engines.responses import InferResponse
from infer_engines.weights.forwards import run_forward
from infer_engines.weights.modules import unwrap
from infer_engines.weights.sources import Source

# Always the same, and longer than a cache block, so that a prefix left over from the last check would show.
_PROMPT = (
    "A ferry makes six crossings a day and carries forty cars on each. On Sunday two crossings are cancelled because "
    "of fog. To find how many cars it carries on that Sunday, we first"
)
_SAMPLES, _TOKENS = 4, 8


@dataclass(frozen=True)
class ParityReport:
    """The gaps are between the engine's logprobs for tokens that it sampled and the trainer's for the same."""

    max_gap: float
    mean_gap: float
    weights_match: bool | None  # None where the backend cannot read its tensors back
    mismatched: tuple[str, ...] | None


@overload
def check_parity(
    engine: InferEngine, model: nn.Module, *, adapter_request: AdapterRequest | None = None
) -> ParityReport: ...


@overload
def check_parity(engine: None, model: nn.Module, *, adapter_request: AdapterRequest | None = None) -> None: ...


def check_parity(
    engine: InferEngine | None, model: nn.Module, *, adapter_request: AdapterRequest | None = None
) -> ParityReport | None:
    """Compare logprobs, and fingerprints of every tensor. In 16 bits only the fingerprints can show a small step.

    With a sharded model every rank calls this, and one that has no engine passes None.
    """
    if not isinstance(model, nn.Module):
        raise checks.refusal("model", "a torch module", model)
    response = mismatched = None
    with Source(model) as source:
        if engine is not None:
            if not is_engine(engine):
                raise checks.refusal("engine", "an InferEngine or None", engine)
            response = _sample(engine, model, adapter_request)
        if engine is not None and _can_read_back(engine):
            weights: Any = source.as_given()
            mismatched = tuple(engine.mismatched_weights(weights, adapter_request=adapter_request))
        elif source.sharded:
            for _ in source.as_given():
                pass
        source.finish("is in check_parity, where a rank with no engine calls check_parity(None, model)")

    if response is None:
        if source.sharded:
            _logprobs(model, torch.zeros(1, 2, dtype=torch.long), torch.zeros(1, 1, dtype=torch.long))
        return None
    answers = torch.tensor([choice.token_ids for choice in response.choices])
    theirs = _logprobs(model, torch.tensor(response.prompt_token_ids).expand(len(answers), -1), answers)
    gaps = (theirs - torch.tensor([choice.token_logprobs for choice in response.choices])).abs()
    gaps[gaps.isnan()] = torch.inf  # NaN would pass `if gap > limit`
    return ParityReport(
        gaps.max().item(), gaps.mean().item(), None if mismatched is None else not mismatched, mismatched
    )


def _can_read_back(engine: InferEngine) -> bool:
    if Capability.WEIGHT_READ_BACK not in engine.capabilities:
        return False
    if not hasattr(engine, "mismatched_weights"):
        logger.warning("%s does not forward mismatched_weights, so only logprobs are compared.", type(engine).__name__)
    return hasattr(engine, "mismatched_weights")


def _sample(engine: InferEngine, model: nn.Module, adapter_request: AdapterRequest | None) -> InferResponse:
    plain: Any = unwrap(model)
    vocab_size = plain.config.get_text_config().vocab_size
    prompt = InferRequest(token_ids=[token_id % vocab_size for token_id in engine.tokenizer.encode(_PROMPT)])
    seed = 0 if Capability.SEED in engine.capabilities else None
    config = RequestConfig.for_rollout(n=_SAMPLES, max_tokens=_TOKENS, ignore_eos=True, seed=seed)
    [response] = engine.infer([prompt], config, adapter_request=adapter_request, use_tqdm=False)
    if any(choice.finish_reason == "abort" for choice in response.choices):
        raise EngineError("the parity check was aborted")
    return response


def _logprobs(model: nn.Module, prompts: Tensor, answers: Tensor) -> Tensor:
    """By the trainer's own forward pass: [rows, answer]."""
    plain: Any = unwrap(model)
    if plain.config.is_encoder_decoder:
        logits = run_forward(model, input_ids=prompts, labels=answers)
    else:
        logits = run_forward(model, input_ids=torch.cat([prompts, answers[:, :-1]], dim=1))
    logprobs = logits[:, -answers.shape[1] :].float().log_softmax(-1).cpu()
    return logprobs.gather(2, answers[..., None])[..., 0]
