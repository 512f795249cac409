"""Prompts from a model's own chat template, which is a stranger's code."""
