"""From prompts to training batches, for your own loop or for TRL."""

from swiftlite.rollout.batches import RolloutBatch, generate
from swiftlite.rollout.episodes import run_episodes
from swiftlite.rollout.routing import replay_routing
from swiftlite.rollout.trl import trl_rollout

__all__ = ["RolloutBatch", "generate", "replay_routing", "run_episodes", "trl_rollout"]
