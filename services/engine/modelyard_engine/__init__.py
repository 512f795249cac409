"""The built-in engine: a small substitute for vLLM, built on torch and transformers."""
