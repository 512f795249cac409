"""Preparing a model: the uploader beside the usual script, on loopback. Run `python -m benchmarks.upload`."""
