"""The whole product under seeded faults. `python -m tests.chaos --help` runs it. See docs/how-to/testing.md."""
