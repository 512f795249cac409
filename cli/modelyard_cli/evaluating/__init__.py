"""The steps of `modelyard evaluate`: reading its arguments, running it, and reporting its result."""
