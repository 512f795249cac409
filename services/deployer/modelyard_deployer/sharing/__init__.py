"""Several submissions on one engine: who may join, the engine's users, and their adapters."""
