"""From tokens to the logits of the next token."""
