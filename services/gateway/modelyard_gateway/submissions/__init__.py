"""Submitting, inspecting, resubmitting and importing."""
