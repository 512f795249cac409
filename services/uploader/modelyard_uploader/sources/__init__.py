"""Where a model comes from, who may read it, and which of its files matter."""
