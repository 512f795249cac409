"""Everything that is kept in NATS: the event log, logs and progress, and key-value tables."""
