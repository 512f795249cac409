"""Decoders, which compute the logits of the next token."""
