"""API keys, browser sessions, and the roles that a route requires."""
