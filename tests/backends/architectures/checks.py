"""Runs a tiny model of one architecture on an engine, and says how it ran and how far it was from the oracle."""

import contextlib
import logging
import re

import torch

from swiftlite import InferRequest, UnsupportedError, load_engine
from tests.support import models, oracle
from tests.support.architectures import WINDOW
from tests.support.engines import rollout

PAGED, RECURRENT, UNPAGED, GENERATE = "paged", "recurrent", "unpaged", "generate"
NATIVE = (PAGED, RECURRENT, UNPAGED)

_TEXT = models.random_ids(4 * WINDOW)
# The first two share two blocks, and are longer than a step. The answer to the last crosses the window.
_PROMPTS = [_TEXT[: 3 * WINDOW - 3], _TEXT[:36] + _TEXT[-14:], _TEXT[-2:], _TEXT[5 : WINDOW + 3]]
_STEP = 45  # tokens
_REASON = re.compile(r"^\S+ (.*), so it runs (?:through model.generate|without a cache)", re.DOTALL)


def run(model, backend="native"):
    """How it ran, the engine's reasons, and the largest gap before and after an update, which `model` keeps."""
    with _reasons() as reasons, _load(model, backend) as engine:
        before = _gaps(engine, model)
        engine.update_weights(_trained_(model))
        return _way_of(engine), reasons, torch.cat([before, _gaps(engine, model)]).max().item()


def _load(model, backend):
    options = {"tokenizer": models.smol_tokenizer(), "device": "cpu", "share_weights": False, "max_model_len": 128}
    if backend == "native":
        with contextlib.suppress(UnsupportedError):  # with this option, a model that would fall back raises
            return load_engine(model, backend, max_batch_tokens=_STEP, **options)
    return load_engine(model, backend, **options)


def _way_of(engine):
    if engine.backend_name != "native":
        return GENERATE
    states = engine.core.backend.native.worker.cache.states
    return PAGED if states is None else UNPAGED if states.layout.unpaged else RECURRENT


def _gaps(engine, model):
    requests = [InferRequest(token_ids=prompt) for prompt in _PROMPTS]
    configs = [rollout(n=n, max_tokens=5) for n in (2, 1, 1, 1)]
    return oracle.gaps(model, engine.infer(requests, configs, use_tqdm=False))


@torch.no_grad()
def _trained_(model):
    """Every weight moves, so that none which starts at zero hides a fault."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
    return model


@contextlib.contextmanager
def _reasons():
    reasons, handler, logger = [], logging.Handler(), logging.getLogger("swiftlite")
    handler.emit = lambda record: reasons.extend(_REASON.findall(record.getMessage()))
    logger.addHandler(handler)
    try:
        yield reasons
    finally:
        logger.removeHandler(handler)
