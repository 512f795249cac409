"""Kubernetes and Docker for tests, in private namespaces. docs/testing.md describes the tier."""
