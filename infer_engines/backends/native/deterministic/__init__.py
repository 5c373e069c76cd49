"""`deterministic=True`: a token's bits depend on its own sequence alone, and not on the batch or the threads."""
