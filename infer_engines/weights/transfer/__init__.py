"""How weights reach a backend or another process: the writer interface, buckets, and their transports."""
