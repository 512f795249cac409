"""Scheduling requests, sampling tokens and building replies."""
