"""The `modelyard` command, and the local stack that it runs on one machine."""
