"""What is decided at load: whether the model is supported, which kernels run it, and the size of the KV cache."""
