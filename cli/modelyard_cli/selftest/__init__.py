"""The selftest: takes a small model through each feature that depends on the hardware."""
