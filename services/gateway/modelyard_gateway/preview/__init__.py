"""The exact prompt of a chat, before or after a model is submitted."""
