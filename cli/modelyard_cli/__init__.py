"""The `modelyard` command, and the one-machine stack."""
