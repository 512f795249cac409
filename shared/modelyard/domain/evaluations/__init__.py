"""Datasets, judges, and the evaluations that compare models with them."""
