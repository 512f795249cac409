"""Chatting with a model, in Modelyard's format and in OpenAI's."""
