from tests.backends.environments import Environment
from tests.backends.suite import NATIVE, Suite

ENVIRONMENT = Environment("openai-agents", {"OPENAI_AGENTS_DISABLE_TRACING": "1"})

SUITES = [Suite("openai-agents", ENVIRONMENT, ["tests/backends/agents_sdk"], (NATIVE, "swiftlite/server/"))]
