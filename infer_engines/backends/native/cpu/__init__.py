"""What makes the native engine fast on a CPU."""
