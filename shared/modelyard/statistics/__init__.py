"""Pure statistics for comparing models. They need NumPy and SciPy, so the client does not import them."""
