"""The `InferEngine` protocol and its engines. Programs import the public names from `swiftlite`."""

__version__ = "0.1.0"
