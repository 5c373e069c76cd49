"""Dataset files in, result records out."""
