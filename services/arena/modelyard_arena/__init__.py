"""battles -> ratings -> deactivated."""
