"""teardown_requested -> torndown. It also cleans up after `failed`, and sweeps."""
