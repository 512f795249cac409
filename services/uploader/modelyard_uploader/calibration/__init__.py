"""The schemes that choose each weight's rounding by running the model on conversations."""
