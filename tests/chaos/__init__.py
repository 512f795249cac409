"""The whole product under seeded faults. `python -m tests.chaos --help` runs it; docs/how-to/testing.md describes it."""
