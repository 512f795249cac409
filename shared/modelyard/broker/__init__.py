"""Everything that is kept in NATS: streams, key-value buckets, and requests between services."""
