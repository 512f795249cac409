"""Runtimes: the places where engines run (local processes or Kubernetes), and how engines are started there."""
