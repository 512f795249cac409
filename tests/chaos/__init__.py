"""The whole product under seeded faults. `python -m tests.chaos --help` runs it; docs/testing.md describes it."""
