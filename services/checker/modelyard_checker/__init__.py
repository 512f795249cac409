"""deployed -> checked -> profiled -> scored."""
