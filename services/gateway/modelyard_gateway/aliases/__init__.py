"""Movable names for submissions."""
