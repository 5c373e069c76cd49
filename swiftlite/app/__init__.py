"""The chat page of `swift app`."""
