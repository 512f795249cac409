"""A SQLite copy of the event log, which answers lists and searches."""
