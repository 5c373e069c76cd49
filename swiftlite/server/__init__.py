"""OpenAI's HTTP API over any engine. `swift deploy` runs it."""
