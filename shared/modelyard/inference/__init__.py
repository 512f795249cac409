"""Talking to a served model: the prompt, the engine client and the choice among candidates."""
