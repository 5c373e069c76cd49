"""Backends turn token ids into token ids. Everything else is the engine's."""
