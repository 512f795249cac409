"""Evaluations: comparing models on a dataset."""
