"""The built-in engine: a small stand-in for vLLM, on torch and transformers."""
