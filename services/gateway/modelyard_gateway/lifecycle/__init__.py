"""Scaling, pinning, deactivating and tearing down a submission."""
