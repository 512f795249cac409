"""The `kubernetes` and `kserve` runtimes."""
