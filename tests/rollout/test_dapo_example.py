"""The DAPO example on a tiny model."""

from examples import dapo
from swiftlite import rollout
from tests.support import models
from tests.support.engines import assert_idle
from tests.support.engines import rollout as config


def test_steps_raise_the_reward_of_the_sampled_answers(load, monkeypatch):
    def parity(prompt, group):  # a random model never gets a sum right
        return group.completion_ids[:, 0] % 2

    for name, value in {"GROUPS": 2, "SAMPLES": 4, "MAX_TOKENS": 2, "reward": parity}.items():
        monkeypatch.setattr(dapo, name, value)
    engine = load(policy := models.with_lora(models.tiny()))
    settings = config(n=4, max_tokens=2, ignore_eos=False)
    batches = rollout.stream_batches(
        engine, dapo.sums(), settings, groups=2, reward=parity, keep=lambda group: group.rewards.std() > 0
    )
    group = next(batches)[:4]
    batches.close()
    before = dapo.summed_loss(policy, group).item()
    assert len([*dapo.train(policy, engine, steps=2)]) == engine.weight_version == 2
    assert dapo.summed_loss(policy, group).item() < before
    assert_idle(engine)
