"""The arena: rates models from their battles, and deactivates those that have lost."""
