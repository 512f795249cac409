"""Conversations, and the formatters that turn them into prompts."""
