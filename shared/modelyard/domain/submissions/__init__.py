"""A submission, its events, the state that they fold to, and the rules about it."""
