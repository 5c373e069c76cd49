"""Scores for generated answers."""
