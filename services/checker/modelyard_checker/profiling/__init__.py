"""The profile stage: how latency grows with load, and the throughput at the target latency."""
