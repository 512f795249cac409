"""The JetStream streams: the event log, the battles, and each submission's log and progress."""
