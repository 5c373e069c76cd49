"""From prompts to training batches, for your own loop or for TRL."""

from swiftlite.rollout.batches import RolloutBatch, generate
from swiftlite.rollout.environments import ToolEnv
from swiftlite.rollout.episodes import run_episodes
from swiftlite.rollout.routing import replay_routing
from swiftlite.rollout.streaming import stream_batches
from swiftlite.rollout.trl import trl_rollout

__all__ = ["RolloutBatch", "ToolEnv", "generate", "replay_routing", "run_episodes", "stream_batches", "trl_rollout"]
