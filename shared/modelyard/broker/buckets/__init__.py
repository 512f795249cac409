"""The key-value buckets in NATS. `catalog` lists them, each with its owner."""
