"""Pure statistics for comparing models. Most need NumPy and SciPy, so the client does not import them."""
