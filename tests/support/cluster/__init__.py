"""Kubernetes and Docker for tests, in private namespaces. docs/how-to/testing.md describes the tier."""
