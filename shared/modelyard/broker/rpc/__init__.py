"""The requests that the gateway sends to other services over NATS, and their replies."""
