"""The vLLM backend. vLLM is imported only once an engine is loaded."""
