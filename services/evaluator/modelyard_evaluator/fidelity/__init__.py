"""Measuring how closely a served model follows its source."""
