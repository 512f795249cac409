"""Modelyard's own cost: `python -m benchmarks.scale.pipeline` and `python -m benchmarks.scale.history`."""
