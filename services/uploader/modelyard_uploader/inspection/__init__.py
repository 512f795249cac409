"""Checks a model from its small files and the headers of its weights. Runs in child processes."""
