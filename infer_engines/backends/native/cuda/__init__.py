"""What makes the native engine fast on CUDA."""
