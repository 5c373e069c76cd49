from tests.support import oracle
from tests.support.engines import request, rollout


def assert_reloads(engine, *sources_and_models):
    """Each update follows an answer whose prompt is in the prefix cache, so stale keys would show."""
    for source, model in sources_and_models:
        engine.infer([request(300)], rollout())
        [before] = engine.infer([request(300)], rollout())
        assert before.usage.cached_tokens >= 256
        oracle.assert_differs(model, [before])
        engine.update_weights(source)
        oracle.assert_matches(model, engine.infer([request(300)], rollout(n=2)))


def assert_follows(engine, *models):
    assert_reloads(engine, *zip(models, models, strict=True))
