"""What ms-swift leaves behind: its prompt templates, and the arguments saved with a checkpoint."""
