"""Two submissions side by side."""
