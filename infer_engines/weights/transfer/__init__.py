"""A model and its weights on their way to another process, for the remote and the hosted backends."""
