"""Turns the images of a prompt into embeddings for the decoder."""
