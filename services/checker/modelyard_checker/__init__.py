"""deployed -> checked."""
