"""The `InferEngine` protocol and its engines. Programs import the public names from `swiftlite`."""
