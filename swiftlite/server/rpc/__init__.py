"""The routes of the remote backend, and those that control the engine."""

from swiftlite.server.rpc.routes import routers

__all__ = ["routers"]
