import contextlib

import pytest

import swiftlite
from infer_engines.engine.engine import Engine
from infer_engines.weights.modules import unwrap
from tests.integrations.generate.support import OPTIONS


@pytest.fixture
def attach():
    with contextlib.ExitStack() as attachments:

        def attach(model, engine=None, **options):
            is_native = not (engine or "backend" in options or unwrap(model).config.is_encoder_decoder)
            return attachments.enter_context(
                swiftlite.attach(model, engine, **(OPTIONS if is_native else {}) | options)
            )

        yield attach


@pytest.fixture
def served(monkeypatch):
    """Each engine that has answered a call of `infer`, in order."""
    engines, infer = [], Engine.infer

    def recording(engine, *args, **kwargs):
        responses = infer(engine, *args, **kwargs)
        engines.append(engine)
        return responses

    monkeypatch.setattr(Engine, "infer", recording)
    return engines
