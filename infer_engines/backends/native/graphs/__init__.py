"""Decode steps that are captured once and then replayed."""
