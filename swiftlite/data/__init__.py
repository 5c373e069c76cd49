"""Reads dataset files into examples."""
