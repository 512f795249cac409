"""What a release has stored opens whole in every later one."""
