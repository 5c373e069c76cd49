"""A transformers model in this process: loading it, or standing on a trainer's."""
